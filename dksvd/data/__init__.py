"""Users' files and arrays, and how their columns become the federation's features."""

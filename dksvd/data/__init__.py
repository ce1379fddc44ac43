"""Tables in memory, and how their columns become the federation's features."""

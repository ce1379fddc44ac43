"""From a job to its stages and its topology, and from the last state to the model file."""

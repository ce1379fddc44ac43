"""Section IV of the paper: its data, its experiments and its figure."""

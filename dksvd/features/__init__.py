"""What is learned about the columns before any method runs."""

"""Reading users' files and data frames into tables, and writing predictions."""

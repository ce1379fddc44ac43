"""What predicts, and how well."""

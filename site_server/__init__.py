"""The site daemon."""

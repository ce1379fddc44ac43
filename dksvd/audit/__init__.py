"""Searching what leaves the sites for rows, with rows that took no part as the control."""

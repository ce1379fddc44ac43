"""Runs the stages that it is handed, on one site's rows."""

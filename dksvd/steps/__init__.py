"""The federated steps that all methods share."""

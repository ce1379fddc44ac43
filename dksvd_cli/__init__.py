"""The dksvd command."""

"""Cloud D-KSVD."""

"""Sparse coding (eq. 1, 5, 9, 13) and the sums over codes that atom updates need."""

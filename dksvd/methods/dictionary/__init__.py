"""Cloud K-SVD, cloud D-KSVD, and the refined dictionaries."""

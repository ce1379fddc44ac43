"""The stated limits. Input past them is refused before work starts."""

MOST_FEATURES = 65_536
"""Columns of a table, after categories are spread out, or values of an image."""

MOST_CLASSES = 1_000
MOST_ATOMS = 32_768
MOST_SITES = 1_000

MOST_CATEGORIES = 100
"""A text column with more distinct values at a site counts as names or record numbers."""

MOST_NAME_BYTES = 256
"""Length of a class or category name in UTF-8."""

MOST_VALUES = 2**28
"""Atoms × features, which is also the length of the longest consensus vector."""

MOST_SPARSITY = 256

MOST_ROWS = 2**30
"""Rows in the whole federation. It sets the fixed-point range of sums over all of them."""

MOST_SHARED_ATOMS = 8_192
"""Atoms of the method dksvd, whose first classifier needs a matrix of atoms × atoms."""

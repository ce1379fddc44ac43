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

MOST_LINE_CHARACTERS = 2**22
"""A line of a text file. It leaves 64 characters for each of the most columns."""

MOST_SHEET_CELLS = 2**24
"""Rows × columns of a workbook's sheet, up to its farthest value. A sheet is loaded whole."""

MOST_WORKBOOK_BYTES = 2**30
"""A workbook's size when unpacked."""

MOST_SHARED_ATOMS = 8_192
"""Atoms of the method dksvd, whose first classifier needs a matrix of atoms × atoms."""

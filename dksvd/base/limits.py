"""The stated limits. Input past them is refused before work starts."""

MAX_FEATURES = 65_536
"""Columns of a table, after categories are spread out, or values of an image."""

MAX_CLASSES = 1_000
MAX_ATOMS = 32_768
MAX_SITES = 1_000

MAX_CATEGORIES = 100
"""A text column with more distinct values at a site counts as names or record numbers."""

MAX_NAME_BYTES = 256
"""Length of a class or category name in UTF-8."""

MAX_VALUES = 2**28
"""Atoms × features, which is also the length of the longest consensus vector."""

MAX_SPARSITY = 256

MAX_ROWS = 2**30
"""Rows in the whole federation. It sets the fixed-point range of sums over all of them."""

MAX_LINE_CHARACTERS = 2**22
"""A line of a text file. It leaves 64 characters for each of the most columns."""

MAX_SHEET_CELLS = 2**24
"""Rows × columns of a workbook's sheet, up to its farthest value. A sheet is loaded whole."""

MAX_WORKBOOK_BYTES = 2**30
"""A workbook's size when unpacked."""

MAX_SHARED_ATOMS = 8_192
"""Atoms of the method dksvd, whose first classifier needs a matrix of atoms × atoms."""

WAIT_SECONDS = 60.0
"""How long a coordinator waits for a site that is away, unless it is told otherwise."""

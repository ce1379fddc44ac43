"""Working on a sample of a table that is larger than any run could use."""

import math

import numpy as np

from dksvd.data.table import Table

MAX_ROWS_IN_USE = 2**22
"""At one site. A step takes 65,536 rows at most, and a default run about a million in all."""


def thinning_for(rows: int) -> int:
    """One row in so many is used. As a power of two, it tells only the table's rough size."""
    return 2 ** max(0, math.ceil(math.log2(max(1, rows) / MAX_ROWS_IN_USE)))


def strided(table: Table) -> Table:
    """Evenly spaced rows, without a copy: enough to tell the schema."""
    step = thinning_for(len(table))
    return table if step == 1 else table.take(slice(None, None, step))


def thinned(table: Table, one_in: int, seed: int) -> Table:
    """Each row by its own chance. Under protection the seed is secret, so no place is favoured."""
    if one_in == 1:
        return table
    gaps = np.random.default_rng(seed).geometric(1 / one_in, 2 * len(table) // one_in + 1000)
    places = gaps.cumsum() - 1
    return table.take(places[places < len(table)])

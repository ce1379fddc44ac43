"""Residuals R, and XᵀR, the sum that atom updates need. Callers validate; this does not.

Atoms and results are padded with zeros to a multiple of LANES.
"""

from typing import Any

import numpy as np

from dksvd.sparse.compiling import inlined, kernel
from dksvd.sparse.lanes import LANES, load, load_first, spread, store

_TILE = 8 * LANES


@kernel
def add_pull(
    rows: np.ndarray,
    atoms: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
    weight: np.ndarray,
    pull: np.ndarray,
) -> None:
    """Add the weighted XᵀR to pull (atoms, padded). weight is (rows, groups)."""
    padded = atoms.shape[1]
    # One tile of one group's atoms stays in the cache while the rows pass.
    for tile in range(0, padded, _TILE):
        for group in range(index.shape[1]):
            for row in range(len(rows)):
                if weight[row, group] == 0:
                    continue
                for f in range(tile, min(tile + _TILE, padded), LANES):
                    rest = _residual(rows, atoms, index, value, row, group, f)
                    away = rest * spread(-weight[row, group])  # lanes can subtract but not add
                    for j in range(index.shape[2]):
                        at = index[row, group, j] * padded + f
                        store(pull, at, load(pull, at) - spread(value[row, group, j]) * away)


@kernel
def fill_residuals(
    rows: np.ndarray,
    atoms: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
    pairs: np.ndarray,
    out: np.ndarray,
) -> None:
    """The residual of each (row, group) in pairs, into out (pairs, padded)."""
    padded = atoms.shape[1]
    for place in range(len(pairs)):
        for f in range(0, padded, LANES):
            rest = _residual(rows, atoms, index, value, pairs[place, 0], pairs[place, 1], f)
            store(out, place * padded + f, rest)


@inlined
def _residual(
    rows: np.ndarray,
    atoms: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
    row: int,
    group: int,
    f: int,
) -> Any:
    """Lanes, from feature f on."""
    rest = load_first(rows, row * rows.shape[1] + f, rows.shape[1] - f)
    for j in range(index.shape[2]):
        atom = load(atoms, index[row, group, j] * atoms.shape[1] + f)
        rest = rest - spread(value[row, group, j]) * atom
    return rest

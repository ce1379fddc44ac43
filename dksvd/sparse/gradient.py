"""What atom updates need: usage, residuals R and the gradient XᵀR. Callers validate; this does not.

X holds the codes. XᵀR points downhill: it is minus the derivative of ½‖R‖² by the atoms.
Atoms and results are padded with zeros to a multiple of LANES.
"""

from typing import Any

import numpy as np

from dksvd.sparse.compiling import inlined, kernel
from dksvd.sparse.lanes import LANES, broadcast, load, masked_load, store

_TILE = 8 * LANES


@kernel
def add_gradient(
    rows: np.ndarray,
    atoms: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
    weight: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add the weighted XᵀR to gradient (atoms, padded). weight is (rows, groups)."""
    padded = atoms.shape[1]
    # Features go in tiles, so that a tile of a group's atoms stays in the cache for all the rows.
    for tile in range(0, padded, _TILE):
        for group in range(index.shape[1]):
            for row in range(len(rows)):
                if weight[row, group] == 0:
                    continue
                for f in range(tile, min(tile + _TILE, padded), LANES):
                    residual = _residual(rows, atoms, index, value, row, group, f)
                    # Lanes have no addition, so the negative is subtracted.
                    negated = residual * broadcast(-weight[row, group])
                    for j in range(index.shape[2]):
                        at = index[row, group, j] * padded + f
                        term = broadcast(value[row, group, j]) * negated
                        store(gradient, at, load(gradient, at) - term)


@kernel
def count_users(
    index: np.ndarray, value: np.ndarray, active: np.ndarray, max_uses: int, atoms: int
) -> np.ndarray:
    """The rows that use each atom in their active codes. No row's part is longer than √max_uses."""
    counts = np.zeros(atoms)
    for row in range(len(index)):
        uses = 0
        for group in range(index.shape[1]):
            for j in range(index.shape[2] * active[row, group]):
                uses += value[row, group, j] != 0
        weight = np.sqrt(max_uses / max(uses, max_uses))
        for group in range(index.shape[1]):
            for j in range(index.shape[2] * active[row, group]):
                counts[index[row, group, j]] += weight * (value[row, group, j] != 0)
    return counts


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
            residual = _residual(rows, atoms, index, value, pairs[place, 0], pairs[place, 1], f)
            store(out, place * padded + f, residual)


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
    """LANES values of a row's residual under a group, from feature f on."""
    residual = masked_load(rows, row * rows.shape[1] + f, rows.shape[1] - f)
    for j in range(index.shape[2]):
        atom = load(atoms, index[row, group, j] * atoms.shape[1] + f)
        residual = residual - broadcast(value[row, group, j]) * atom
    return residual

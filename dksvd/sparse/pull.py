"""XᵀR, the sum over rows that atom updates need. Callers validate; this does not."""

import numpy as np
from numba import uint64

from dksvd.sparse.compiling import kernel


@kernel
def add_pull(
    rows: np.ndarray,
    atoms: np.ndarray,
    index: np.ndarray,
    value: np.ndarray,
    weight: np.ndarray,
    pull: np.ndarray,
) -> None:
    """Add the weighted XᵀR to pull (atoms, features). weight is (rows, groups)."""
    width = uint64(rows.shape[1])
    residual = np.empty(rows.shape[1], np.float32)
    for row in range(len(rows)):
        for group in range(index.shape[1]):
            if weight[row, group] == 0:
                continue
            for f in range(width):
                residual[f] = rows[row, f]
            for j in range(index.shape[2]):
                atom, code = uint64(index[row, group, j]), value[row, group, j]
                for f in range(width):
                    residual[f] -= code * atoms[atom, f]
            for j in range(index.shape[2]):
                atom = uint64(index[row, group, j])
                code = value[row, group, j] * weight[row, group]
                for f in range(width):
                    pull[atom, f] += code * residual[f]

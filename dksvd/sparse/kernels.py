"""The inner loops, compiled once by Numba and cached. Callers validate; these do not."""

import numpy as np
from numba import njit, uint64

from dksvd.sparse.lanes import LANES, first_best, if_greater, load, spread, store

# An atom with less squared length than this outside the chosen atoms' span is a duplicate, as far
# as float32 can tell. A gain below this share of the row's energy is rounding.
_LEAST_PIVOT = np.float32(1e-5)
_LEAST_GAIN = np.float32(1e-12)

kernel = njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")


@kernel
def aligned(size: int) -> np.ndarray:
    """Float32 zeros that start on a cache line, so that no vector load straddles two."""
    spare = np.zeros(size + 16, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[skip : skip + size]


@kernel
def pursue(
    products: np.ndarray,
    energies: np.ndarray,
    gram: np.ndarray,
    starts: np.ndarray,
    order_recursive: bool,
    index: np.ndarray,
    value: np.ndarray,
    residual: np.ndarray,
) -> None:
    """Batch-OMP of each row under each group of unit atoms.

    products (rows, atoms) holds row·atom, energies (rows,) the squared row lengths, and gram[k]
    atom k's products with its own group, padded with zeros to a multiple of LANES. Fills index and
    value (rows, groups, sparsity) and the squared residuals (rows, groups).

    basis[j] holds every atom's product with the j-th orthonormalised chosen atom. Its entries at
    the chosen atoms are the Cholesky factor, so a single back-substitution ends the row.
    """
    sparsity, padded = index.shape[2], gram.shape[1]
    basis = aligned(sparsity * padded)  # laid out (padded / LANES, sparsity, LANES)
    left = aligned(padded)  # each atom's product with the residual
    outside = aligned(padded)  # each atom's squared length outside the chosen atoms' span
    factor = np.zeros((sparsity, sparsity), np.float32)
    chosen = np.zeros(sparsity, np.int64)
    along = np.zeros(sparsity, np.float32)
    zero, floor = spread(0), spread(1e-3)

    for group in range(len(starts) - 1):
        start, size = starts[group], starts[group + 1] - starts[group]
        most, whole = min(sparsity, size), size - size % LANES
        for row in range(len(products)):
            if whole < size:
                store(left, whole, zero)
                for tail in range(uint64(whole), uint64(size)):
                    left[tail] = products[row, uint64(start) + tail]
            top = where = zero
            for k in range(0, size, LANES):
                at = row * products.shape[1] + start + k
                rest = load(products, at) if k < whole else load(left, k)
                store(left, k, rest)
                store(outside, k, spread(1))
                where = if_greater(rest * rest, top, spread(k), where)
                top = if_greater(rest * rest, top, rest * rest, top)

            energy, used = energies[row], 0
            for j in range(most):
                best = first_best(top, where)
                pivot = gram[start + best, best]
                at = (best - best % LANES) * sparsity + best % LANES
                for i in range(j):
                    factor[j, i] = basis[uint64(at + i * LANES)]
                    pivot -= factor[j, i] * factor[j, i]
                if pivot < _LEAST_PIVOT or left[best] * left[best] <= _LEAST_GAIN * energies[row]:
                    break
                factor[j, j] = np.float32(1) / np.sqrt(pivot)
                chosen[j], along[j] = best, left[best] * factor[j, j]
                energy -= along[j] * along[j]
                used = j + 1
                if used == most:
                    break

                scale, step = spread(factor[j, j]), spread(along[j])
                top = where = zero
                for k in range(0, size, LANES):
                    new = load(gram, (start + best) * padded + k)
                    for i in range(j):
                        new = new - spread(factor[j, i]) * load(basis, k * sparsity + i * LANES)
                    new = new * scale
                    store(basis, k * sparsity + j * LANES, new)
                    rest = load(left, k) - step * new
                    store(left, k, rest)
                    gain = rest * rest
                    if order_recursive:
                        length = load(outside, k) - new * new
                        store(outside, k, length)
                        gain = gain / if_greater(length, floor, length, floor)
                    where = if_greater(gain, top, spread(k), where)
                    top = if_greater(gain, top, gain, top)

            for j in range(used - 1, -1, -1):
                along[j] *= factor[j, j]
                for i in range(j):
                    along[i] -= factor[j, i] * along[j]
            for j in range(sparsity):
                index[row, group, j] = start + chosen[j] if j < used else 0
                value[row, group, j] = along[j] if j < used else np.float32(0)
            residual[row, group] = max(energy, np.float32(0))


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

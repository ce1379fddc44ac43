"""Batch orthogonal matching pursuit (Batch-OMP). Callers validate; this does not.

basis[j] holds every atom's product with the j-th orthonormalised chosen atom. Its entries at the
chosen atoms are the Cholesky factor, so a single back-substitution gives a row's coefficients.

Each step of a row depends on the one before. So the rows of a small batch, as many as fit in the
L1 cache, take their steps in turn, and the processor overlaps their work.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from dksvd.sparse.compiling import aligned, inlined, kernel
from dksvd.sparse.lanes import (
    LANES,
    argmax,
    broadcast,
    if_greater,
    load,
    masked_load,
    prefetch,
    store,
)

# An atom with less squared length than this outside the chosen atoms' span is a duplicate, as far
# as float32 can tell. A gain below this share of the row's energy is rounding.
_MIN_PIVOT = np.float32(1e-5)
_MIN_GAIN = np.float32(1e-12)
_L1_CACHE_VALUES = 8192  # 32 KiB of float32
# A large Gram matrix comes from main memory, and among the reads of the basis the processor does
# not notice that a line of it is being read in order. So it is asked for this many values ahead.
_PREFETCH_DISTANCE = 512
# Order-recursive OMP divides by an atom's remaining squared length. Below this, rounding error
# would make a near-duplicate look like the best atom.
_LENGTH_FLOOR = 1e-3


class _Batch(NamedTuple):
    """The working state of the rows that are coded together. m numbers them."""

    basis: np.ndarray  # (rows, padded / LANES, sparsity, LANES), flat
    correlation: np.ndarray  # (rows, padded): each atom's product with the residual
    outside: np.ndarray  # (rows, padded): its squared length outside the chosen atoms' span
    # In the arrays below, each row has a lane.
    chosen: np.ndarray  # (sparsity, LANES)
    cholesky: np.ndarray  # (sparsity, sparsity, LANES), with the diagonal inverted
    projection: np.ndarray  # (sparsity, LANES): the row's product with each orthonormalised atom
    energy: np.ndarray  # (LANES,): the residual's squared length
    min_gain: np.ndarray  # (LANES,): infinite once the row has stopped


@kernel
def batch_omp(
    products: np.ndarray,
    energies: np.ndarray,
    gram: np.ndarray,
    starts: np.ndarray,
    order_recursive: bool,
    index: np.ndarray,
    value: np.ndarray,
    residual: np.ndarray,
) -> None:
    """Code each row under each group of unit atoms that starts marks out.

    products holds row·atom for the atoms of those groups, energies (rows,) the squared row lengths,
    and gram[k] atom k's products with its own group, padded with zeros to a multiple of LANES.
    Fills index and value (rows, groups, sparsity) and the squared residuals (rows, groups). If
    index and value have no rows, only the residuals are worked out.
    """
    sparsity, padded = index.shape[2], gram.shape[1]
    capacity = min(LANES, 1 + _L1_CACHE_VALUES // ((sparsity + 1) * padded))
    batch = _Batch(
        aligned(capacity * padded * sparsity),
        aligned(capacity * padded).reshape(capacity, padded),
        aligned(capacity * padded).reshape(capacity, padded),
        np.zeros((sparsity, LANES), np.uint64),
        aligned(sparsity * sparsity * LANES).reshape(sparsity, sparsity, LANES),
        aligned(sparsity * LANES).reshape(sparsity, LANES),
        aligned(LANES),
        aligned(LANES),
    )
    for group in range(len(starts) - 1):
        start, own = starts[group], gram[starts[group] : starts[group + 1]]
        steps = min(sparsity, len(own))
        for first in range(0, len(products), capacity):
            count = min(capacity, len(products) - first)
            for m in range(count):
                at = (first + m) * products.shape[1] + start - starts[0]
                _choose_first(batch, m, products, at, len(own), energies[uint64(first + m)])
            for j in range(steps):
                for m in range(count):
                    _take_atom(batch, m, j, own)
                for m in range(count if j + 1 < steps else 0):
                    _choose_next(batch, m, j, own, order_recursive)
            for m in range(count):
                residual[uint64(first + m), group] = max(batch.energy[m], np.float32(0))
            if not len(index):
                continue
            _back_substitute(batch, steps)
            for m in range(count):
                row = uint64(first + m)
                for j in range(sparsity):
                    found = batch.projection[j, m] if j < steps else np.float32(0)
                    index[row, group, j] = start + np.int64(batch.chosen[j, m]) if found else 0
                    value[row, group, j] = found


@inlined
def _choose_first(
    batch: _Batch, m: int, products: np.ndarray, at: int, size: int, energy: float
) -> None:
    top = offsets = broadcast(0)
    for k in range(0, size, LANES):
        correlation = masked_load(products, at + k, size - k)
        store(batch.correlation, m * batch.correlation.shape[1] + k, correlation)
        store(batch.outside, m * batch.correlation.shape[1] + k, broadcast(1))
        offsets = if_greater(correlation * correlation, top, broadcast(k), offsets)
        top = if_greater(correlation * correlation, top, correlation * correlation, top)
    batch.chosen[0, m] = argmax(top, offsets)
    batch.energy[m], batch.min_gain[m] = energy, _MIN_GAIN * energy


@inlined
def _take_atom(batch: _Batch, m: int, j: int, gram: np.ndarray) -> None:
    """Extend the Cholesky factor. A row that has stopped gets zeros, which change nothing."""
    best = batch.chosen[j, m]
    pivot, correlation, lane = gram[best, best], batch.correlation[m, best], np.int64(best) % LANES
    at = (m * gram.shape[1] + np.int64(best) - lane) * len(batch.chosen) + lane
    for i in range(j):
        entry = batch.cholesky[j, i, m] = batch.basis[uint64(at + i * LANES)]
        pivot -= entry * entry
    if pivot < _MIN_PIVOT or correlation * correlation <= batch.min_gain[m]:
        batch.min_gain[m] = pivot = np.float32(np.inf)
    inverse = batch.cholesky[j, j, m] = np.float32(1) / np.sqrt(pivot)
    projection = batch.projection[j, m] = correlation * inverse
    batch.energy[m] -= projection * projection


@inlined
def _choose_next(batch: _Batch, m: int, j: int, gram: np.ndarray, order_recursive: bool) -> None:
    """Project chosen atom j out of all correlations, and choose the atom that gains most."""
    sparsity, padded = len(batch.chosen), gram.shape[1]
    line = np.int64(batch.chosen[j, m]) * padded
    scale, step = broadcast(batch.cholesky[j, j, m]), broadcast(batch.projection[j, m])
    floor = broadcast(_LENGTH_FLOOR)
    top = offsets = broadcast(0)
    for k in range(0, len(gram), LANES):
        at, new = m * padded + k, load(gram, line + k)
        prefetch(gram, line + k + _PREFETCH_DISTANCE)
        for i in range(j):
            earlier = load(batch.basis, at * sparsity + i * LANES)
            new = new - broadcast(batch.cholesky[j, i, m]) * earlier
        new = new * scale
        store(batch.basis, at * sparsity + j * LANES, new)
        correlation = load(batch.correlation, at) - step * new
        store(batch.correlation, at, correlation)
        gain = correlation * correlation
        if order_recursive:
            length = load(batch.outside, at) - new * new
            store(batch.outside, at, length)
            gain = gain / if_greater(length, floor, length, floor)
        offsets = if_greater(gain, top, broadcast(k), offsets)
        top = if_greater(gain, top, gain, top)
    batch.chosen[j + 1, m] = argmax(top, offsets)


@inlined
def _back_substitute(batch: _Batch, steps: int) -> None:
    """Turn the projections into the coefficients, for all rows of the batch at once."""
    for j in range(steps - 1, -1, -1):
        line = j * len(batch.chosen) * LANES
        solved = load(batch.projection, j * LANES) * load(batch.cholesky, line + j * LANES)
        store(batch.projection, j * LANES, solved)
        for i in range(j):
            part = load(batch.cholesky, line + i * LANES) * solved
            store(batch.projection, i * LANES, load(batch.projection, i * LANES) - part)

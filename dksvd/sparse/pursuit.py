"""Batch-OMP. Callers validate; this does not.

basis[j] holds every atom's product with the j-th orthonormalised chosen atom. Its entries at the
chosen atoms are the Cholesky factor, so a single back-substitution ends a row.

Each step of a row must wait for the one before. So a team of rows, as many as fit in the first
cache, take their steps in turn, and the processor overlaps them.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from dksvd.sparse.compiling import aligned, inlined, kernel
from dksvd.sparse.lanes import LANES, best_place, if_greater, load, load_first, spread, store

# An atom with less squared length than this outside the chosen atoms' span is a duplicate, as far
# as float32 can tell. A gain below this share of the row's energy is rounding.
_LEAST_PIVOT = np.float32(1e-5)
_LEAST_GAIN = np.float32(1e-12)
_CACHED_VALUES = 8192


class _Team(NamedTuple):
    basis: np.ndarray  # (members, padded / LANES, sparsity, LANES), flat
    left: np.ndarray  # (members, padded): each atom's product with the residual
    outside: np.ndarray  # (members, padded): its squared length outside the chosen atoms' span
    # In the rest, each member has a lane.
    chosen: np.ndarray  # (sparsity, LANES)
    factor: np.ndarray  # (sparsity, sparsity, LANES), with the diagonal inverted
    along: np.ndarray  # (sparsity, LANES): the row's product with each orthonormalised atom
    energy: np.ndarray  # (LANES,): of the residual
    least_gain: np.ndarray  # (LANES,): infinite once the row has stopped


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
    """Code each row under each group of unit atoms.

    products (rows, atoms) holds row·atom, energies (rows,) the squared row lengths, and gram[k]
    atom k's products with its own group, padded with zeros to a multiple of LANES. Fills index and
    value (rows, groups, sparsity) and the squared residuals (rows, groups). If index and value have
    no rows, only the residuals are worked out.
    """
    sparsity, padded = index.shape[2], gram.shape[1]
    places = min(LANES, 1 + _CACHED_VALUES // ((sparsity + 1) * padded))
    team = _Team(
        aligned(places * padded * sparsity),
        aligned(places * padded).reshape(places, padded),
        aligned(places * padded).reshape(places, padded),
        np.zeros((sparsity, LANES), np.uint64),
        aligned(sparsity * sparsity * LANES).reshape(sparsity, sparsity, LANES),
        aligned(sparsity * LANES).reshape(sparsity, LANES),
        aligned(LANES),
        aligned(LANES),
    )
    for group in range(len(starts) - 1):
        start, own = starts[group], gram[starts[group] : starts[group + 1]]
        steps = min(sparsity, len(own))
        for first in range(0, len(products), places):
            members = min(places, len(products) - first)
            for m in range(members):
                at = (first + m) * products.shape[1] + start
                _begin(team, m, products, at, len(own), energies[uint64(first + m)])
            for j in range(steps):
                for m in range(members):
                    _take_atom(team, m, j, own)
                for m in range(members if j + 1 < steps else 0):
                    _choose_next(team, m, j, own, order_recursive)
            for m in range(members):
                residual[uint64(first + m), group] = max(team.energy[m], np.float32(0))
            if not len(index):
                continue
            _back_substitute(team, steps)
            for m in range(members):
                row = uint64(first + m)
                for j in range(sparsity):
                    found = team.along[j, m] if j < steps else np.float32(0)
                    index[row, group, j] = start + np.int64(team.chosen[j, m]) if found else 0
                    value[row, group, j] = found


@inlined
def _begin(team: _Team, m: int, products: np.ndarray, at: int, size: int, energy: float) -> None:
    top = where = spread(0)
    for k in range(0, size, LANES):
        rest = load_first(products, at + k, size - k)
        store(team.left, m * team.left.shape[1] + k, rest)
        store(team.outside, m * team.left.shape[1] + k, spread(1))
        where = if_greater(rest * rest, top, spread(k), where)
        top = if_greater(rest * rest, top, rest * rest, top)
    team.chosen[0, m] = best_place(top, where)
    team.energy[m], team.least_gain[m] = energy, _LEAST_GAIN * energy


@inlined
def _take_atom(team: _Team, m: int, j: int, gram: np.ndarray) -> None:
    """Add a line to the factor. A row that has stopped gets zeros, which change nothing."""
    best = team.chosen[j, m]
    pivot, rest, lane = gram[best, best], team.left[m, best], np.int64(best) % LANES
    at = (m * gram.shape[1] + np.int64(best) - lane) * len(team.chosen) + lane
    for i in range(j):
        entry = team.factor[j, i, m] = team.basis[uint64(at + i * LANES)]
        pivot -= entry * entry
    if pivot < _LEAST_PIVOT or rest * rest <= team.least_gain[m]:
        team.least_gain[m] = pivot = np.float32(np.inf)
    inverse = team.factor[j, j, m] = np.float32(1) / np.sqrt(pivot)
    along = team.along[j, m] = rest * inverse
    team.energy[m] -= along * along


@inlined
def _choose_next(team: _Team, m: int, j: int, gram: np.ndarray, order_recursive: bool) -> None:
    """Take atom j's part out of all products, and find the atom with the most left."""
    sparsity, padded = len(team.chosen), gram.shape[1]
    line = np.int64(team.chosen[j, m]) * padded
    scale, step, floor = spread(team.factor[j, j, m]), spread(team.along[j, m]), spread(1e-3)
    top = where = spread(0)
    for k in range(0, len(gram), LANES):
        at, new = m * padded + k, load(gram, line + k)
        for i in range(j):
            new = new - spread(team.factor[j, i, m]) * load(team.basis, at * sparsity + i * LANES)
        new = new * scale
        store(team.basis, at * sparsity + j * LANES, new)
        rest = load(team.left, at) - step * new
        store(team.left, at, rest)
        gain = rest * rest
        if order_recursive:
            length = load(team.outside, at) - new * new
            store(team.outside, at, length)
            gain = gain / if_greater(length, floor, length, floor)
        where = if_greater(gain, top, spread(k), where)
        top = if_greater(gain, top, gain, top)
    team.chosen[j + 1, m] = best_place(top, where)


@inlined
def _back_substitute(team: _Team, steps: int) -> None:
    """Turn along into the coefficients, for all members at once."""
    for j in range(steps - 1, -1, -1):
        line = j * len(team.chosen) * LANES
        solved = load(team.along, j * LANES) * load(team.factor, line + j * LANES)
        store(team.along, j * LANES, solved)
        for i in range(j):
            part = load(team.factor, line + i * LANES) * solved
            store(team.along, i * LANES, load(team.along, i * LANES) - part)

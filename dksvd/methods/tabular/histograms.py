"""The inner loops of boosting: sums of gradients by node and bin, and the best split of each."""

import numpy as np
from numba import uint64

from dksvd.models.trees import (
    BLOCK_ROWS,
    MISSING_BIN,
    BinnedColumn,
    Bins,
    add_changes,
    add_trees,
    descend,
)
from dksvd.sparse.compiling import inlined, kernel

# So many times the variance of the noise joins the penalty. The best of many splits is the one that
# the noise favours most, so once would not be enough.
_NOISE_WEIGHT = 4.0


@kernel
def sum_by_bin(
    bins: np.ndarray,
    columns: np.ndarray,
    right: np.ndarray,
    searched: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row's values to sums (nodes, cells, values), at one node of each level.

    The tree at place n of columns and right leads to the node of level n, and places[n] says which
    values it sums. cells gives the cell of each bin of each searched column.
    """
    own_cells = np.empty((BLOCK_ROWS, len(searched)), np.uint32)
    nodes = np.empty(BLOCK_ROWS, np.uint32)
    for first in range(0, len(bins), BLOCK_ROWS):
        block, own = bins[first : first + BLOCK_ROWS], values[first : first + BLOCK_ROWS]
        for at, column in enumerate(searched):
            for row in range(len(block)):
                own_cells[row, at] = cells[at, block[row, uint64(column)]]
        for level in range(len(places)):
            descend(block, columns[level], right[level], level, nodes)
            for pair in range(places.shape[1] // 2):  # two at a time is far faster
                even, odd = uint64(places[level, 2 * pair]), uint64(places[level, 2 * pair + 1])
                for row in range(len(block)):
                    node, one, two = nodes[row], own[row, even], own[row, odd]
                    for at in range(len(searched)):
                        cell = own_cells[row, at]
                        sums[node, cell, uint64(2 * pair)] += one
                        sums[node, cell, uint64(2 * pair + 1)] += two


@kernel
def sum_by_leaf(
    bins: np.ndarray, columns: np.ndarray, right: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's leaf in the last tree, and each leaf's sums of the values and then its rows."""
    depth, nodes = len(columns) - 1, columns.shape[1]
    reached, sums = np.empty(len(bins), np.uint32), np.zeros((nodes + 1, values.shape[1] + 1))
    for first in range(0, len(bins), BLOCK_ROWS):
        block = slice(first, first + BLOCK_ROWS)
        descend(bins[block], columns[depth], right[depth], depth, reached[block])
    for row in range(len(bins)):
        reached[row] -= nodes
        for at in range(values.shape[1]):
            sums[reached[row], at] += values[row, at]
        sums[reached[row], values.shape[1]] += 1
    return reached, sums


@kernel
def best_splits(
    sums: np.ndarray,
    starts: np.ndarray,
    ordered: np.ndarray,
    penalty: float,
    noise: float,
    min_rows: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each node: the place of the best column, its gain, and whether each cell goes right.

    sums is (nodes, cells, gradients and then Hessians), and noise is that of a gradient. A node
    without a split has no gain, and all its cells go left.
    """
    nodes, cells, width = sums.shape
    best, gains = np.zeros(nodes, np.int64), np.zeros(nodes)
    right, order = np.zeros((nodes, cells), np.bool_), np.empty(cells, np.int64)
    left, whole, cell_penalty = np.zeros(width), np.zeros(width), _NOISE_WEIGHT * noise**2
    for node in range(nodes):
        for place in range(len(ordered)):
            own = sums[node, starts[place] : starts[place + 1]]
            size = len(own)
            whole[:] = 0
            for cell in range(size):
                for value in range(width):
                    whole[value] += own[cell, value]
            for missing_last in range(2 if ordered[place] else 1):
                _arrange(own, ordered[place], missing_last, penalty, order)
                left[:] = 0
                for cut in range(1, size):
                    for value in range(width):
                        left[value] += own[order[cut - 1], value]
                    variances = cut * cell_penalty, (size - cut) * cell_penalty
                    gain = _gain(left, whole, variances[0], variances[1], penalty, min_rows)
                    if gain > gains[node]:
                        best[node], gains[node] = place, gain
                        right[node] = False
                        for cell in order[cut:size]:
                            right[node, starts[place] + cell] = True
    return best, gains, right


@inlined
def _arrange(own: np.ndarray, ordered: bool, last: int, penalty: float, order: np.ndarray) -> None:
    """Numbers keep their order, with the missing bin first or last. Categories go by their mean."""
    outputs = own.shape[1] // 2
    for cell in range(len(own)):
        order[cell] = (MISSING_BIN + cell + last) % len(own)
    if not ordered:
        means = np.empty(len(own))
        for cell in range(len(own)):  # an insertion sort
            mean, at = own[cell, 0] / (max(own[cell, outputs], 0.0) + penalty), cell
            while at and means[at - 1] > mean:
                means[at], order[at] = means[at - 1], order[at - 1]
                at -= 1
            means[at], order[at] = mean, cell


@inlined
def _gain(
    left: np.ndarray,
    whole: np.ndarray,
    left_noise: float,
    right_noise: float,
    penalty: float,
    min_rows: float,
) -> float:
    """The fall in the loss, or zero if a side may have too few rows."""
    outputs, gain, left_rows, right_rows = len(left) // 2, 0.0, 0.0, 0.0
    for output in range(outputs):
        slope, other_slope = left[output], whole[output] - left[output]
        curve = max(left[outputs + output], 0.0)
        other_curve = max(whole[outputs + output] - left[outputs + output], 0.0)
        gain += slope**2 / (curve + penalty + left_noise)
        gain += other_slope**2 / (other_curve + penalty + right_noise)
        gain -= whole[output] ** 2 / (curve + other_curve + penalty + left_noise + right_noise)
        # A row's gradient is at most one, and its Hessian a quarter.
        left_rows = max(left_rows, abs(slope), 4 * curve)
        right_rows = max(right_rows, abs(other_slope), 4 * other_curve)
    return gain if min(left_rows, right_rows) >= min_rows else 0.0


def warm_up() -> None:
    """Compile the kernels, or load them from the cache."""
    bins, sums, places = np.zeros((1, 1), np.uint16), np.zeros((1, 1, 2)), np.arange(2)
    columns, right = np.zeros((2, 1), np.int32), np.zeros((2, 1, 1), np.uint8)
    values, one = np.zeros((1, 2)), places[None]
    sum_by_bin(bins, columns, right, places[:1], one, values, one, sums)
    sum_by_leaf(bins, columns, right, values)
    best_splits(sums, places, np.ones(1, bool), 1.0, 0.0, 1.0)
    forest = columns, right, np.zeros((2, 2, 1), np.float32)
    add_trees(bins, *forest, np.zeros((1, 1)))
    add_changes(bins, bins[0], places[:1], *forest, np.zeros((1, 1, 1)))
    Bins(input_count=1, columns=[BinnedColumn(source=0)]).apply(np.zeros((1, 1)))

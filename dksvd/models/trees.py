"""Boosted decision trees on binned columns."""

from functools import cached_property
from typing import Self

import numpy as np
from numba import uint64
from pydantic import Field, model_validator

from dksvd.base.records import Array, Record, require_shapes
from dksvd.models.predictor import FeatureExtractor, Predictor
from dksvd.sparse.compiling import inlined, kernel

MISSING_BIN = 0
BLOCK_ROWS = 128
"""So many rows go down a tree together, and their bins stay in the L1 cache."""


class BinnedColumn(Record):
    """A number column has edges, and a text column has categories. Values start at bin one."""

    source: int = Field(ge=0)  # its first input
    edges: tuple[float, ...] = ()
    categories: int = Field(0, ge=0, lt=2**16)
    missing_bin: int = Field(MISSING_BIN, ge=0)  # a usual one, if training saw no missing values

    @property
    def size(self) -> int:
        return 1 + (self.categories or len(self.edges) + 1)


class Bins(FeatureExtractor):
    """Gives the bin of each column."""

    input_count: int
    columns: tuple[BinnedColumn, ...] = Field(min_length=1)

    @property
    def inputs(self) -> int:
        return self.input_count

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def sizes(self) -> np.ndarray:
        return np.array([column.size for column in self.columns])

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return _find_bins(np.require(rows, float, ["C", "W"]), *self._flattened)

    @cached_property
    def _flattened(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns' fields, and all their edges. Each column's edges end with infinity."""
        fields = [(c.source, c.categories, c.missing_bin, len(c.edges) + 1) for c in self.columns]
        return np.array(fields), np.concatenate([(*own.edges, np.inf) for own in self.columns])

    @model_validator(mode="after")
    def _columns_fit(self) -> Self:
        for own in self.columns:
            if own.source + max(1, own.categories) > self.inputs or own.missing_bin >= own.size:
                raise ValueError("a binned column does not fit the inputs")
        return self


class BoostedTrees(Predictor):
    """Full binary trees, in which node n has the children 2n + 1 and 2n + 2."""

    extractor: Bins
    columns: Array  # (trees, nodes): the column that each node tests
    right: Array  # (trees, nodes, bytes): a bit for each bin, set if its rows go right
    leaves: Array  # (trees, nodes + 1, classes)
    intercept: Array

    @property
    def classes(self) -> int:
        return len(self.intercept)

    @property
    def depth(self) -> int:
        return self.columns.shape[1].bit_length()

    @property
    def summary(self) -> str:
        return f"{len(self.columns):,} trees of depth {self.depth}"

    def scores(self, rows: np.ndarray) -> np.ndarray:
        scores = np.tile(self.intercept.astype(float), (len(rows), 1))
        add_trees(rows, self.columns, self.right, self.leaves, scores)
        return scores

    def changes(self, inputs: np.ndarray, typical: np.ndarray, spans: np.ndarray) -> np.ndarray:
        bins, (usual,) = self.extractor.apply(inputs), self.extractor.apply(typical[None])
        changes = np.zeros((len(inputs), spans[-1] + 1, self.classes))
        of_columns = spans[[column.source for column in self.extractor.columns]]
        add_changes(bins, usual, of_columns, self.columns, self.right, self.leaves, changes)
        return changes.transpose(1, 0, 2)

    def first(self, trees: int) -> Self:
        parts = {name: getattr(self, name)[:trees] for name in ("columns", "right", "leaves")}
        return self.replace(**parts)

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if self.columns.ndim != 2 or (self.columns.dtype, self.right.dtype) != (np.int32, np.uint8):
            raise ValueError("the trees' splits are not whole numbers")
        trees, classes, nodes = len(self.columns), self.intercept.size, 2**self.depth - 1
        require_shapes(
            (self.columns, (trees, nodes)),
            (self.right, (trees, nodes, mask_bytes(self.extractor))),
            (self.leaves, (trees, nodes + 1, classes)),
            (self.intercept, (classes,)),
        )
        if ((self.columns < 0) | (self.columns >= self.extractor.width)).any():
            raise ValueError("a tree tests a column that there is not")
        return self


def mask_bytes(bins: Bins) -> int:
    return -(-int(bins.sizes.max()) // 8)


@kernel
def _find_bins(rows: np.ndarray, fields: np.ndarray, edges: np.ndarray) -> np.ndarray:
    bins, places = np.empty((len(rows), len(fields)), np.uint16), np.empty(BLOCK_ROWS, np.uint32)
    for first in range(0, len(rows), BLOCK_ROWS):
        block, start = rows[first : first + BLOCK_ROWS], 0
        for column, (source, categories, missing_bin, count) in enumerate(fields):
            places[:] = 0
            if categories:
                _find_categories(block, uint64(source), categories, places)
            else:
                _search_edges(block, uint64(source), edges[start : start + count], places)
            for row in range(len(block)):
                missing = np.isnan(block[row, source])
                bins[first + row, column] = missing_bin if missing else 1 + places[row]
            start += count
    return bins


@inlined
def _find_categories(rows: np.ndarray, source: int, categories: int, places: np.ndarray) -> None:
    for row in range(len(rows)):
        place = 0
        for category in range(categories):
            place = max(place, category * (rows[row, source + uint64(category)] > 0.5))
        places[row] = place


@inlined
def _search_edges(rows: np.ndarray, source: int, edges: np.ndarray, places: np.ndarray) -> None:
    """A binary search in which the rows take turns, so that no step waits for the one before."""
    count = len(edges)
    while count > 1:
        half = count // 2
        for row in range(len(rows)):
            places[row] += half * (edges[places[row] + uint64(half - 1)] < rows[row, source])
        count -= half


@inlined
def _child(right: np.ndarray, node: np.uint32, bin_: int) -> np.uint32:
    return np.uint32(2 * node + 1 + ((right[node, uint64(bin_ >> 3)] >> (bin_ & 7)) & 1))


@inlined
def descend(
    bins: np.ndarray, columns: np.ndarray, right: np.ndarray, levels: int, nodes: np.ndarray
) -> None:
    """Fill nodes with the node of one tree that each row reaches after so many levels.

    The rows take turns, so that no step waits for the one before.
    """
    nodes[:] = 0
    for _ in range(levels):
        for row in range(len(bins)):
            node = nodes[row]
            nodes[row] = _child(right, node, bins[row, np.uint32(columns[node])])


@kernel
def add_trees(
    bins: np.ndarray, columns: np.ndarray, right: np.ndarray, leaves: np.ndarray, scores: np.ndarray
) -> None:
    first_leaf, depth = uint64(columns.shape[1]), int(np.log2(leaves.shape[1]))
    nodes = np.empty(BLOCK_ROWS, np.uint32)
    for first in range(0, len(bins), BLOCK_ROWS):
        block, own = bins[first : first + BLOCK_ROWS], scores[first : first + BLOCK_ROWS]
        for tree in range(len(columns)):
            descend(block, columns[tree], right[tree], depth, nodes)
            for output in range(scores.shape[1]):
                for row in range(len(block)):
                    own[row, output] += leaves[tree, nodes[row] - first_leaf, output]


@kernel
def add_changes(
    bins: np.ndarray,
    typical: np.ndarray,
    spans: np.ndarray,
    columns: np.ndarray,
    right: np.ndarray,
    leaves: np.ndarray,
    changes: np.ndarray,
) -> None:
    """Add to changes (rows, spans, classes) what making each span of columns typical would do.

    A span moves a row to another leaf only if it turns the row off its path at some node.
    """
    first_leaf, depth = uint64(columns.shape[1]), int(np.log2(leaves.shape[1]))
    reached, counted = np.empty(BLOCK_ROWS, np.uint32), np.zeros(changes.shape[1], np.int64)
    walk = 0  # numbers each pair of a row and a tree, so that a span counts once for each pair
    for first in range(0, len(bins), BLOCK_ROWS):
        block, own = bins[first : first + BLOCK_ROWS], changes[first : first + BLOCK_ROWS]
        for tree in range(len(columns)):
            tested, sides = columns[tree], right[tree]
            descend(block, tested, sides, depth, reached)
            for row in range(len(block)):
                node, leaf, walk = np.uint32(0), reached[row] - first_leaf, walk + 1
                for level in range(depth):
                    column = np.uint32(tested[node])
                    span, other = np.uint32(spans[column]), _child(sides, node, typical[column])
                    node = _child(sides, node, block[row, column])
                    if other == node or counted[span] == walk:
                        continue
                    counted[span] = walk
                    for _ in range(level + 1, depth):
                        column = np.uint32(tested[other])
                        kept, usual = block[row, column], typical[column]
                        other = _child(sides, other, usual if spans[column] == span else kept)
                    for output in range(changes.shape[2]):
                        own[row, span, output] += leaves[tree, other - first_leaf, output]
                        own[row, span, output] -= leaves[tree, leaf, output]

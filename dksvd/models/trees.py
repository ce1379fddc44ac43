"""Boosted decision trees on binned columns."""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from dksvd.base.records import Array, Record, require_shapes
from dksvd.models.predictor import FeatureExtractor, Predictor
from dksvd.sparse.compiling import inlined, kernel

MISSING_BIN = 0


class BinnedColumn(Record):
    """A number column has edges, and a text column has categories. Values start at bin one."""

    source: int = Field(ge=0)  # its first input
    edges: tuple[float, ...] = ()
    categories: int = Field(0, ge=0, lt=2**16)
    missing_bin: int = Field(MISSING_BIN, ge=0)  # a usual one, if training saw no missing values

    @property
    def size(self) -> int:
        return 1 + (self.categories or len(self.edges) + 1)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        first = rows[:, self.source]
        if self.categories:
            places = rows[:, self.source : self.source + self.categories].argmax(axis=1)
        else:
            places = np.searchsorted(self.edges, first)
        return np.where(np.isnan(first), self.missing_bin, 1 + places)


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
        return np.column_stack([column.apply(rows) for column in self.columns]).astype(np.uint16)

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


@inlined
def descend(
    bins: np.ndarray, row: int, columns: np.ndarray, right: np.ndarray, tree: int, levels: int
) -> int:
    """The node of one tree that a row reaches after so many levels."""
    node = 0
    for _ in range(levels):
        own = bins[row, columns[tree, node]]
        node = 2 * node + 1 + ((right[tree, node, own >> 3] >> (own & 7)) & 1)
    return node


@kernel
def add_trees(
    bins: np.ndarray, columns: np.ndarray, right: np.ndarray, leaves: np.ndarray, scores: np.ndarray
) -> None:
    nodes, depth = columns.shape[1], int(np.log2(leaves.shape[1]))
    for row in range(len(bins)):
        for tree in range(len(columns)):
            leaf = descend(bins, row, columns, right, tree, depth) - nodes
            for output in range(scores.shape[1]):
                scores[row, output] += leaves[tree, leaf, output]

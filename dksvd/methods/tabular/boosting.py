"""Gradient boosting from noisy histograms, with one sum for each tree.

A tree needs a sum for each level, and one for its leaves. So several trees grow at once, each a
level behind the one before, and every sum serves them all. A tree's upper splits are then chosen
a few trees early, but its leaves are always fitted to the latest gradients.
"""

import math
from dataclasses import dataclass

import numpy as np

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind, Sum, repetition_factor
from dksvd.base.records import Array, Tagged
from dksvd.engine.rows import Rows
from dksvd.engine.site import Part, Site
from dksvd.engine.stage import Summing, shared_random, spending
from dksvd.engine.state import Census, State
from dksvd.methods.tabular.histograms import best_splits, sum_by_bin, sum_by_leaf
from dksvd.methods.tabular.outputs import MAX_CURVATURE, Outputs
from dksvd.models.linear import LinearClassifier
from dksvd.models.trees import BoostedTrees, add_trees
from dksvd.sparse.threads import map_blocks

MAX_BATCH_ROWS = 2**18  # in one step, in the whole federation
_THREAD_ROWS = 2**15  # each such part of a batch has histograms of its own, so parts are few
_MIN_NOISE = 0.5  # rows, in each bin
# Each sum searches half the columns, within this range. That shortens the sums, and keeps the
# trees that grow together from all making the same splits.
_SEARCHED_COLUMNS = 6, 48
_SEARCHED_CELLS = 24  # for a number column
_SEARCHED_OUTPUTS = 3  # classes take turns to choose a tree's splits; its leaves serve them all
# The best of some hundred splits gains about this much by chance. Columns that gain more, or lead
# to splits that do, are searched more often: one of average merit so many times more than one of
# none. That finds interactions whose columns say nothing alone.
_CHANCE_GAIN, _MERIT_WEIGHT = 8.0, 2.0
# Where nearly all rows are of one class, a split that gains less would only fence in a few odd
# ones. The upper levels are free, since an interaction shows only further down.
_MIN_GAIN, _FREE_LEVELS = 4.0, 2
# Trees may yet explain rows that logistic regression cannot. So they judge outliers by the flatter
# scores that they start from, and allow this many times the gap. At far more they memorise.
_OUTLIER_LENIENCY = 1.4
_MAX_LEAF = 2.0  # in logits, before the learning rate
_TINY = 1e-9  # so that nothing is divided by zero before the first split


class Growing(Tagged):
    """The unfinished trees, as in BoostedTrees. The one at place n has n levels."""

    columns: Array
    right: Array
    gains: Array  # (columns, bins): of all splits so far at the lower edge of each bin
    merits: Array  # (columns,): the gains beyond chance of its splits and of their children
    linear_weight: float  # the trees start from the logistic model's scores times this


@dataclass(frozen=True)
class Schedule:
    trees: int  # in each step
    all_trees: int  # at most, in the run
    learning_rate: float
    penalty: float  # L2, on each leaf


@dataclass(frozen=True)
class _Search:
    """What the trees may split on in one sum."""

    columns: np.ndarray
    cells: np.ndarray  # (columns, bins): neighbouring bins share a cell of the histogram
    starts: np.ndarray  # each column's first cell, and then the number of cells


def scores_of(site: Site, state: State, part: str, rows: Rows) -> np.ndarray:
    """The logistic model's and the trees' together. A step may leave them for the next."""
    linear, trees = state[LinearClassifier], state[BoostedTrees]
    kept = site.keep(f"{part} scores", rows, dict)
    if kept.get("linear") is linear and kept.get("trees") is trees:
        return kept["scores"].copy()
    scores = _first_scores(site, state, part, rows)
    # Tree by tree, as a step adds them, so that a restarted site gets the same bits.
    bins, forest = rows.extracted(trees.extractor), (trees.columns, trees.right, trees.leaves)
    map_blocks(lambda part: add_trees(bins[part], *forest, scores[part]), len(rows), _THREAD_ROWS)
    return scores[:, Outputs(state[Census]).classes]


def _first_scores(site: Site, state: State, part: str, rows: Rows) -> np.ndarray:
    linear, kept = state[LinearClassifier], site.keep(f"{part} linear scores", rows, dict)
    if kept.get("linear") is not linear:
        kept.update(linear=linear, scores=rows.scores(linear))
    return state[BoostedTrees].intercept + state[Growing].linear_weight * kept["scores"]


def boost(schedule: Schedule, part: Part, site: Site, state: State) -> Summing[State]:
    trees, census, outputs = state[BoostedTrees], state[Census], Outputs(state[Census])
    rate = min(1.0, MAX_BATCH_ROWS / census.counts.sum())
    rows = site.rows(state, part).sample(rate, state.step)
    grower, scores = _Grower(schedule, site, state, rows, rate), scores_of(site, state, part, rows)
    grown, outliers = [], np.zeros(0, int)
    if site.job.safeguards.level == "default":
        first = _first_scores(site, state, part, rows)[:, outputs.classes]
        outliers = np.flatnonzero(outputs.outliers(first, rows.labels, _OUTLIER_LENIENCY))
    for number in range(len(trees.columns), len(trees.columns) + schedule.trees):
        gradients, hessians = outputs.derivatives(scores, rows.labels)
        gradients[outliers] = hessians[outliers] = 0
        columns, right, leaves, reached = yield from spending(
            1 / schedule.trees, grower.grow(number, gradients, hessians)
        )
        scores += leaves[reached]
        grown.append((columns, right, outputs.for_all_classes(leaves).astype(np.float32)))
    names = "columns", "right", "leaves"
    parts = zip(names, zip(*grown, strict=True), strict=True)
    trees = trees.replace(**{name: np.vstack([getattr(trees, name), new]) for name, new in parts})
    kept = site.keep(f"{part} scores", rows, dict)
    kept.update(linear=state[LinearClassifier], trees=trees, scores=scores)
    return state.having(trees, state[Growing].replace(**grower.progress()))


class _Grower:
    def __init__(self, schedule: Schedule, site: Site, state: State, rows: Rows, rate: float):
        extractor, growing = state[BoostedTrees].extractor, state[Growing]
        self.schedule, self.safeguards = schedule, site.job.safeguards
        self.bins, self.sizes = rows.extracted(extractor), extractor.sizes
        self.ordered = np.array([not column.categories for column in extractor.columns])
        self.columns, self.right = growing.columns.copy(), growing.right.copy()
        self.gains, self.merits = growing.gains.copy(), growing.merits.copy()
        self.depth, self.random = len(self.columns) - 1, shared_random(site.job, state)
        self.searched = min(len(self.sizes), int(np.clip(len(self.sizes) / 2, *_SEARCHED_COLUMNS)))
        self.max_rows = 2 * rate * state[Census].counts.sum() + 1000
        self.min_noise = _MIN_NOISE * repetition_factor(rate * schedule.all_trees)

    def progress(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("columns", "right", "gains", "merits")}

    def grow(
        self, number: int, gradients: np.ndarray, hessians: np.ndarray
    ) -> Summing[tuple[np.ndarray, ...]]:
        """One more level for each tree. Returns the finished one, and the leaf of each row."""
        values, search = np.hstack([gradients, hessians / MAX_CURVATURE]), self._search()
        by_bin = self._histograms(search, number, values)
        reached, by_leaf = sum_by_leaf(self.bins, self.columns, self.right, values)
        # Under --epsilon the leaves are scaled up, so that they get half of the budget.
        cells = self.depth * self.searched
        scale = math.sqrt(cells) if self.safeguards.epsilon else 1.0
        square = _max_square(gradients.shape[1])
        total = yield Contribution(
            Kind.GRADIENT_HISTOGRAMS,
            np.append(by_bin, scale * by_leaf),
            math.sqrt(cells * square + scale**2 * (square + 1)),
            self.min_noise,
            max_rows=self.max_rows,
        )
        of_bins, of_leaves = np.split(total.values.astype(float), [by_bin.size])
        self._split(search, Sum(of_bins.reshape(by_bin.shape), total.noise))
        leaves = self._leaves(Sum(of_leaves.reshape(by_leaf.shape).T / scale, total.noise / scale))
        finished = self.columns[-1], self.right[-1]
        self.columns, self.right = (
            np.vstack([0 * own[:1], own[:-1]]) for own in (self.columns, self.right)
        )
        return *finished, leaves, reached

    def _search(self) -> _Search:
        """Some columns, and a few of each one's edges, since fewer cells gather less noise.

        Those that have served before are likelier. The least of some exponential keys, each over
        its weight, are a weighted sample.
        """
        weights = 1 + _MERIT_WEIGHT * self.merits / (self.merits.mean() + _TINY)
        order = np.argsort(self.random.exponential(size=len(weights)) / weights)
        columns = np.sort(order[: self.searched])
        gains, bins = self.gains[columns], np.arange(self.gains.shape[1])
        usual = gains.sum(axis=1, keepdims=True) / self.sizes[columns, None] + _TINY
        keys = self.random.exponential(size=gains.shape) / (1 + gains / usual)
        keys[bins >= self.sizes[columns, None]], keys[:, :2] = np.inf, -1
        limit = np.sort(keys, axis=1)[:, :_SEARCHED_CELLS][:, -1:]
        opens_cell = ((keys <= limit) | ~self.ordered[columns, None]) & (keys < np.inf)
        cells = np.cumsum(opens_cell).reshape(keys.shape) - 1
        return _Search(columns, cells, np.append(cells[:, 0], cells[-1, -1] + 1))

    def _histograms(self, search: _Search, number: int, values: np.ndarray) -> np.ndarray:
        """(nodes, cells, values). The nodes of each level are those of another tree."""
        outputs = values.shape[1] // 2
        turn = np.arange(min(outputs, _SEARCHED_OUTPUTS))
        trees = number - np.arange(self.depth)[:, None]
        chosen = (trees * (_SEARCHED_OUTPUTS - 1) + turn) % outputs
        shape = 2**self.depth - 1, search.starts[-1], 2 * len(turn)
        places = np.hstack([chosen, outputs + chosen])
        splits = self.columns, self.right, search.columns, search.cells

        def work(part: slice) -> np.ndarray:
            sum_by_bin(self.bins[part], *splits, values[part], places, sums := np.zeros(shape))
            return sums

        return sum(map_blocks(work, len(values), _THREAD_ROWS), np.zeros(shape))

    def _split(self, search: _Search, total: Sum) -> None:
        total.values[:, :, total.values.shape[2] // 2 :] *= MAX_CURVATURE
        rules = self.schedule.penalty, total.noise, MIN_SUPPORT + 2 * total.noise
        ordered = self.ordered[search.columns]
        best, gains, right = best_splits(total.values, search.starts, ordered, *rules)
        nodes, columns = np.arange(len(best)), search.columns[best]
        levels = np.log2(nodes + 1).astype(int)
        sides = np.take_along_axis(right, search.cells[best], axis=1)
        sides[(gains < _MIN_GAIN) & (levels >= _FREE_LEVELS)] = False
        self.columns[levels, nodes] = columns
        self.right[levels, nodes] = np.packbits(sides, axis=1, bitorder="little")
        np.add.at(self.gains, (columns, 1 + sides[:, 1:].argmax(axis=1)), gains)
        beyond_chance = np.maximum(gains - _CHANCE_GAIN, 0)
        np.add.at(self.merits, columns, beyond_chance)
        np.add.at(self.merits, self.columns[levels[1:], (nodes[1:] - 1) // 2], beyond_chance[1:])

    def _leaves(self, total: Sum) -> np.ndarray:
        """A Newton step for each leaf and output, and none for a leaf with too few rows."""
        gradients, hessians = np.split(total.values[:-1], 2)
        curvature = (
            MAX_CURVATURE * np.maximum(hessians, 0) + self.schedule.penalty + 2 * total.noise
        )
        steps = np.clip(-gradients / curvature, -_MAX_LEAF, _MAX_LEAF)
        steps *= self.safeguards.supported(Sum(total.values[-1], total.noise))
        return (self.schedule.learning_rate * steps.T).astype(np.float32)


def _max_square(outputs: int) -> float:
    """Bounds the squared length of a row's gradients and its Hessians over MAX_CURVATURE.

    With several outputs, the first is at most 2, and the second is 16·Σp²(1 − p)² ≤ 16·4/27.
    """
    return 2.0 if outputs == 1 else 2 + 64 / 27

"""Finding where each column's values lie, although no site may state its least or greatest.

The first histogram counts values by their magnitude. Each further one splits the bins that hold
many rows. That closes in on any offset or scale, and long tails cost nothing.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind, Sum
from dksvd.engine.stage import Summing
from dksvd.models.quantiles import Quantiles

_MAGNITUDES = 4.0 ** np.arange(-60, 61)
_FIRST_EDGES = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])
_FIRST_SHARE = 0.5  # of the privacy budget; the splits share the rest
# Five splits into 256 find seconds among Unix times. Under --epsilon the noise hides such detail.
SPLITS, PRIVATE_SPLITS = 5, 2
_MAX_PARTS = 256  # for one column in one split, shared among its bins by their rows
# A bin is split if it has more of the rows than this, or more of the width that nine tenths span.
_MAX_BIN_SHARE, _MAX_BIN_WIDTH = 1 / 64, 1 / 8
_SIGNIFICANT = 4.0  # a count of so many standard deviations of the noise is not noise alone
# Among all columns' hundreds of magnitudes, noise alone does reach that, and one such bin at 10²⁰
# would set its column's scale. So a bin over so many times larger than the certain ones needs more.
_CERTAIN, _MAX_REACH = 6.5, 16
_WINDOW = 5  # bins that are judged together, so that a thin tail is not lost
_POINT_SHARE = 0.9  # a part with so much of its bin's rows, at the last split, is one value
_MAX_LEVELS, _MAX_VALUES = 512, 2**22
_MAX_DIGITS = 15  # that a double always holds


class Bins(NamedTuple):
    """The bins of all columns, by column and then in order. Each has its low end, not its high."""

    column: np.ndarray
    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray
    point: np.ndarray  # whether the bin's rows seem to share one value

    def only(self, chosen: np.ndarray) -> "Bins":
        return Bins(*(field[chosen] for field in self))


@dataclass(frozen=True)
class Histograms:
    bins: Bins  # only those that hold rows
    columns: int
    floor: float  # a bin with fewer rows than this was left out, as it could be noise alone

    def by_column(self, values: np.ndarray) -> np.ndarray:
        """The sums of one value for each bin."""
        return np.bincount(self.bins.column, values, self.columns).astype(float)

    @cached_property
    def rows(self) -> np.ndarray:
        return self.by_column(self.bins.rows)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each bin's share of its column's rows."""
        return self.bins.rows / self.rows[self.bins.column]

    @cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The bins, with each point shrunk to the likeliest value."""
        low, high, point = self.bins.low.copy(), self.bins.high.copy(), self.bins.point
        low[point] = high[point] = _shortest_decimals(low[point], high[point])
        return low, high

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """(columns, levels), and zero for an empty column."""
        (low, high), rows = self.ends, self.bins.rows
        values = np.zeros((self.columns, len(levels)))
        for column, own in _runs(self.bins.column):
            above = np.cumsum(rows[own])
            place = np.minimum(above.searchsorted(levels * above[-1]), len(above) - 1)
            excess, place = above[place] - levels * above[-1], own.start + place
            within = np.maximum(1 - excess / rows[place], 0)
            values[column] = low[place] + within * (high[place] - low[place])
        return values

    def mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.ends
        mean = self.by_column(self.shares * (low + high) / 2)
        squares = ((low + high) / 2 - mean[self.bins.column]) ** 2 + (high - low) ** 2 / 12
        return mean, np.sqrt(self.by_column(self.shares * squares))


def as_quantiles(histograms: Histograms, present: np.ndarray) -> Quantiles:
    levels = np.linspace(0, 1, 1 + min(_MAX_LEVELS, _MAX_VALUES // max(1, histograms.columns)))
    resolution = histograms.floor / np.maximum(histograms.floor, histograms.rows)
    return Quantiles(values=histograms.quantiles(levels), present=present, resolution=resolution)


def measure_histograms(
    values: np.ndarray, expected_rows: float, splits: int
) -> Summing[tuple[Histograms, np.ndarray]]:
    """The columns' histograms, and each one's share of rows with a value."""
    if not values.shape[1]:
        none = np.zeros(0)
        return Histograms(Bins(none.astype(int), none, none, none, none > 0), 0, 1), none
    columns = np.sort(values.T.astype(float), axis=1)  # NaN sorts last
    # The count past the last edge is that of missing values.
    below = np.array([np.append(own.searchsorted(_FIRST_EDGES), len(own)) for own in columns])
    total = yield from _sum_counts(np.diff(below), len(columns), _FIRST_SHARE)
    # Even without noise, one wild value among many should not set a column's scale.
    floor = max(_SIGNIFICANT * total.noise, 1.5 if expected_rows > 100 else 0.5)
    counts, missing = total.values[:, :-1].astype(float), total.values[:, -1]
    column, kept = np.nonzero((counts >= floor) & _within_reach(counts, total.noise))
    low, high = _FIRST_EDGES[kept], _FIRST_EDGES[kept + 1]
    found = Histograms(Bins(column, low, high, counts[column, kept], low == 0), len(counts), floor)
    present = found.rows / np.maximum(found.rows + np.where(missing >= floor, missing, 0), 1)

    for _ in range(splits):
        parents, low, high = _parts(found, total.noise)
        own_counts, runs = np.zeros(len(parents)), _runs(found.bins.column[parents])
        if not runs:
            break
        for number, own in runs:
            before = columns[number].searchsorted
            own_counts[own] = before(high[own]) - before(low[own])
        total = yield from _sum_counts(own_counts, len(runs), (1 - _FIRST_SHARE) / splits)
        found = replace(found, bins=_refined(found.bins, parents, low, high, total))
    return found, present


def _runs(column: np.ndarray) -> list[tuple[int, slice]]:
    """Each column that has bins, and where they are."""
    starts = np.flatnonzero(np.diff(column, prepend=-1)).tolist()
    return [(column[start], slice(start, end)) for start, end in pairwise([*starts, len(column)])]


def _sum_counts(counts: np.ndarray, columns: int, share: float) -> Summing[Sum]:
    """A row is in one bin of each column."""
    return (yield Contribution(Kind.HISTOGRAMS, counts.astype(float), columns**0.5, 1, share))


def _within_reach(counts: np.ndarray, noise: float) -> np.ndarray:
    """The first histogram's bins that are not far larger than those which surely hold rows."""
    sizes = np.minimum(np.abs(_FIRST_EDGES[:-1]), np.abs(_FIRST_EDGES[1:]))
    certain = counts >= np.minimum(_CERTAIN * noise, counts.max(axis=1, keepdims=True))
    largest = (sizes * certain).max(axis=1, keepdims=True)
    return sizes <= _MAX_REACH * np.where(largest > 0, largest, 1)


def _parts(found: Histograms, noise: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each part's bin and ends. A bin worth splitting gets parts that stand out from the noise."""
    column, low, high, rows, _ = found.bins
    usual_range = np.ptp(found.quantiles(np.array([0.05, 0.95])), axis=1)
    wide = high - low > _MAX_BIN_WIDTH * usual_range[column]
    wanted = ((found.shares > _MAX_BIN_SHARE) | wide) & (low != 0)  # zero has a bin of its own
    most = np.minimum(_MAX_PARTS * found.shares, rows / max(_SIGNIFICANT * noise, 1e-9))
    counts = wanted * 2 ** np.log2(most.clip(2)).astype(int)
    parents = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]
    # Each end is a few bits long, and the parts are a power of two, so nothing is rounded.
    width = (high - low)[parents] / counts[parents]
    return parents, low[parents] + place * width, low[parents] + (place + 1) * width


def _refined(old: Bins, parents: np.ndarray, low: np.ndarray, high: np.ndarray, total: Sum) -> Bins:
    """Each split bin gives way to its parts, which share its rows."""
    kept = _significant(total.values, parents, max(_SIGNIFICANT * total.noise, 0.5))
    parents, counts = parents[kept], total.values[kept].astype(float)
    in_parts = np.bincount(parents, counts, len(old.rows))
    shares, whole = counts / in_parts[parents], np.flatnonzero(in_parts == 0)
    rows = old.rows[parents] * shares
    parts = Bins(old.column[parents], low[kept], high[kept], rows, shares > _POINT_SHARE)
    both = Bins(*map(np.append, parts, old.only(whole)))
    return both.only(np.argsort(np.append(parents, whole), kind="stable"))


def _significant(counts: np.ndarray, parents: np.ndarray, floor: float) -> np.ndarray:
    """Parts that are full enough alone, or with their neighbours. A spike lends them little."""
    places = np.arange(len(counts)) + _WINDOW // 2 * parents  # gaps keep the bins apart
    capped = np.bincount(places, np.minimum(counts, floor))
    together = np.convolve(capped, np.ones(_WINDOW))[places + _WINDOW // 2]
    return (counts >= floor) | ((together >= floor * math.sqrt(_WINDOW)) & (counts > 0))


def _shortest_decimals(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The number with the fewest digits in each bin, since that is what people record."""
    found, left = low.copy(), np.flatnonzero(low)
    for digits, weight in product(range(_MAX_DIGITS), (0, 0.5)):
        near = low[left] + weight * (high[left] - low[left])
        decimals = digits - np.floor(np.log10(np.abs(near)))
        # Powers of ten above one are exact, and their inverses are not.
        up, down = 10 ** np.maximum(decimals, 0), 10 ** np.maximum(-decimals, 0)
        rounded = np.rint(near * up / down) * down / up
        fits = (low[left] <= rounded) & (rounded < high[left])
        found[left[fits]], left = rounded[fits], left[~fits]
    return found

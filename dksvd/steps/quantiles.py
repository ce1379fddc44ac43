"""Finding where each column's values lie, although no site may state its least or greatest.

The first histogram counts values by their magnitude. Each further one splits the bins that hold
many rows. That closes in on any offset or scale, and long tails cost nothing.
"""

import math
from dataclasses import dataclass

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


@dataclass
class Histogram:
    """One column's bins that hold rows, in order. Each runs from low up to, but without, high."""

    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray
    point: np.ndarray  # whether the bin's rows seem to share one value
    floor: float  # a bin with fewer rows than this was left out, as it could be noise alone

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The bins, with each point shrunk to the likeliest value."""
        low, high = self.low.copy(), self.high.copy()
        for place in np.flatnonzero(self.point):
            low[place] = high[place] = _shortest_decimal(low[place], high[place])
        return low, high

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        if not len(self.rows):
            return np.zeros(len(levels))
        (low, high), above = self.ends(), np.cumsum(self.rows)
        place = np.minimum(np.searchsorted(above, levels * above[-1]), len(above) - 1)
        within = np.clip(1 - (above[place] - levels * above[-1]) / self.rows[place], 0, 1)
        return low[place] + within * (high - low)[place]

    def mean_and_std(self) -> tuple[float, float]:
        if not len(self.rows):
            return 0.0, 0.0
        (low, high), shares = self.ends(), self.rows / self.rows.sum()
        mean = shares @ (low + high) / 2
        return mean, math.sqrt(shares @ (((low + high) / 2 - mean) ** 2 + (high - low) ** 2 / 12))


def as_quantiles(histograms: list[Histogram], present: np.ndarray) -> Quantiles:
    levels = np.linspace(0, 1, 1 + min(_MAX_LEVELS, _MAX_VALUES // max(1, len(histograms))))
    values = np.array([histogram.quantiles(levels) for histogram in histograms])
    resolution = np.array([own.floor / max(own.floor, own.rows.sum()) for own in histograms])
    return Quantiles(values=values.reshape(-1, len(levels)), present=present, resolution=resolution)


def measure_histograms(
    values: np.ndarray, expected_rows: float, splits: int
) -> Summing[tuple[list[Histogram], np.ndarray]]:
    """Each column's histogram, and its share of rows with a value."""
    if not values.shape[1]:
        return [], np.zeros(0)
    columns = np.sort(values.T.astype(float), axis=1)  # NaN sorts last
    # The count past the last edge is that of missing values.
    below = np.array([np.append(own.searchsorted(_FIRST_EDGES), len(own)) for own in columns])
    total = yield from _sum_counts(np.diff(below), len(columns), _FIRST_SHARE)
    # Even without noise, one wild value among many should not set a column's scale.
    floor = max(_SIGNIFICANT * total.noise, 1.5 if expected_rows > 100 else 0.5)
    histograms = []
    for counts in total.values[:, :-1]:
        kept = np.flatnonzero((counts >= floor) & _within_reach(counts, total.noise))
        low, high = _FIRST_EDGES[kept], _FIRST_EDGES[kept + 1]
        histograms.append(Histogram(low, high, counts[kept].astype(float), low == 0, floor))
    missing = np.where(total.values[:, -1] >= floor, total.values[:, -1], 0)
    found = np.array([histogram.rows.sum() for histogram in histograms])
    present = found / np.maximum(found + missing, 1)

    share = (1 - _FIRST_SHARE) / splits
    for _ in range(splits):
        edges = [_split_edges(histogram, total.noise) for histogram in histograms]
        own_counts = [
            np.diff(column.searchsorted(parts))
            for column, by_bin in zip(columns, edges, strict=True)
            for parts in by_bin.values()
        ]
        if not own_counts:
            break
        total = yield from _sum_counts(np.concatenate(own_counts), sum(map(bool, edges)), share)
        summed = iter(np.split(total.values, np.cumsum([len(own) for own in own_counts])))
        for number, by_bin in enumerate(edges):
            splits_of = {place: (parts, next(summed)) for place, parts in by_bin.items()}
            histograms[number] = _refined(histograms[number], splits_of, total.noise)
    return histograms, present


def _sum_counts(counts: np.ndarray, columns: int, share: float) -> Summing[Sum]:
    """A row is in one bin of each column."""
    return (yield Contribution(Kind.HISTOGRAMS, counts.astype(float), columns**0.5, 1, share))


def _within_reach(counts: np.ndarray, noise: float) -> np.ndarray:
    """The first histogram's bins that are not far larger than those which surely hold rows."""
    sizes = np.minimum(np.abs(_FIRST_EDGES[:-1]), np.abs(_FIRST_EDGES[1:]))
    certain = counts >= min(_CERTAIN * noise, counts.max())
    return sizes <= _MAX_REACH * (sizes[certain].max() or 1)


def _significant(counts: np.ndarray, floor: float) -> np.ndarray:
    """Bins that are full enough alone, or with their neighbours. A spike lends them little."""
    capped = np.pad(np.minimum(counts, floor), _WINDOW // 2)
    together = np.convolve(capped, np.ones(_WINDOW), "valid") >= floor * math.sqrt(_WINDOW)
    return (counts >= floor) | (together & (counts > 0))


def _split_edges(histogram: Histogram, noise: float) -> dict[int, np.ndarray]:
    """For each bin worth splitting, parts that would each stand out from the noise."""
    low, high, rows = histogram.low, histogram.high, histogram.rows
    shares = rows / max(1, rows.sum())
    parts = np.minimum(_MAX_PARTS * shares, rows / max(_SIGNIFICANT * noise, 1e-9)).clip(2)
    wide = high - low > _MAX_BIN_WIDTH * np.ptp(histogram.quantiles(np.array([0.05, 0.95])))
    wanted = ((shares > _MAX_BIN_SHARE) | wide) & (low != 0)  # zero has a bin of its own
    return {
        int(place): np.linspace(low[place], high[place], 1 + 2 ** int(math.log2(parts[place])))
        for place in np.flatnonzero(wanted)
    }


def _refined(
    old: Histogram, splits: dict[int, tuple[np.ndarray, np.ndarray]], noise: float
) -> Histogram:
    """Each split bin gives way to its parts, which share its rows."""
    whole, new = np.ones(len(old.rows), bool), []
    for place, (edges, counts) in splits.items():
        kept = np.flatnonzero(_significant(counts, max(_SIGNIFICANT * noise, 0.5)))
        if len(kept):
            shares, whole[place] = counts[kept] / counts[kept].sum(dtype=float), False
            point = shares > _POINT_SHARE
            new.append((edges[kept], edges[kept + 1], old.rows[place] * shares, point))
    new.append((old.low[whole], old.high[whole], old.rows[whole], old.point[whole]))
    low, high, rows, point = map(np.concatenate, zip(*new, strict=True))
    order = np.argsort(low)
    return Histogram(low[order], high[order], rows[order], point[order], old.floor)


def _shortest_decimal(low: float, high: float) -> float:
    """The number with the fewest digits in a bin, since that is what people record."""
    middle = (low + high) / 2
    candidates = (float(f"{near:.{digits}g}") for digits in range(1, 18) for near in (low, middle))
    return next((number for number in candidates if low <= number < high), low)

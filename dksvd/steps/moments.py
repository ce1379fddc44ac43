"""Each column's mean and standard deviation, from sums in which one row counts for little.

A sum can be bounded only once the column's range is known, and no site may state its least or
greatest value. So histograms find where most rows lie: first by magnitude, then closer in for
columns, such as dates, that vary little about a large value.
"""

import math

import numpy as np

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind, Sum
from dksvd.engine.stage import Summing
from dksvd.models.scaler import Moments

_POWERS = 120  # of four, from 4^-59 to 4^60, on each side of zero
_MAGNITUDES = 4.0 ** np.arange(1 - _POWERS // 2, 1 + _POWERS // 2)
_UPPER_EDGES = np.concatenate([-_MAGNITUDES[::-1] / 4, [0], _MAGNITUDES])
_LOWER_EDGES = -_UPPER_EDGES[::-1]
_BINS = 32
_MAX_ZOOMS, _MAX_PASSES = 4, 3

Range = tuple[np.ndarray, np.ndarray]


def measure(values: np.ndarray, rows: float) -> Summing[Moments]:
    """Of (rows, columns), with NaN where missing. It spends a step's budget."""
    return (yield from _moments(values, (yield from _ranges(values, rows)), rows))


def _histograms(bins: np.ndarray, present: np.ndarray, size: int, share: float) -> Summing[Sum]:
    width = bins.shape[1]
    cells = (bins + np.arange(width, dtype=np.int32) * size)[present]
    counts = np.bincount(cells, minlength=width * size).reshape(width, size).astype(float)
    return (yield Contribution(Kind.HISTOGRAMS, counts, math.sqrt(width), min_noise=1, share=share))


def _full_span(counts: Sum, rows: float) -> Range:
    """The first and last bin with more in it than noise or a stray row could put there."""
    floor = max(6.5 * counts.noise, 0.002 * rows, 1.5 if rows > 100 else 0.5)
    full = counts.values >= np.minimum(floor, counts.values.max(axis=1, keepdims=True))
    return full.argmax(axis=1), full.shape[1] - 1 - full[:, ::-1].argmax(axis=1)


def _within(counts: Sum, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Each column's rows from its first bin to its last."""
    bins = np.arange(counts.values.shape[1])
    return (counts.values * ((first[:, None] <= bins) & (bins <= last[:, None]))).sum(axis=1)


def _ranges(values: np.ndarray, rows: float) -> Summing[Range]:
    present = ~np.isnan(values)
    powers = np.clip((np.frexp(values)[1] + _POWERS + 1) >> 1, 1, _POWERS)
    bins = _POWERS + powers * (values > 0) - powers * (values < 0)
    counts = yield from _histograms(bins, present, 2 * _POWERS + 1, share=0.3)
    first, last = _full_span(counts, rows)
    # Where no bin stands out from the noise, the column is as good as empty.
    blank = counts.values.max(axis=1) <= 5 * counts.noise
    low, high = np.where(blank, 0, _LOWER_EDGES[first]), np.where(blank, 0, _UPPER_EDGES[last])
    if 30 * counts.noise > rows:
        # Bins that the noise hides may hold much of a column, and on either side of zero.
        partial = _within(counts, first, last) < 0.8 * rows
        radius = np.maximum(-low, high)
        low, high = np.where(partial, -radius, low), np.where(partial, radius, high)

    narrow = np.flatnonzero((last - first <= 1) & (low * high > 0))
    for _ in range(_MAX_ZOOMS):
        if not len(narrow):
            break
        start, step = low[narrow], (high - low)[narrow] / _BINS
        places = np.nan_to_num((values[:, narrow] - start) / step)
        bins = np.clip(places, 0, _BINS - 1).astype(np.int32)
        counts = yield from _histograms(bins, present[:, narrow], _BINS, 0.3 / _MAX_ZOOMS)
        first, last = _full_span(counts, rows)
        held = _within(counts, first, last)
        closer = held > np.maximum(0.6 * counts.values.sum(axis=1), 6.5 * counts.noise)
        low[narrow[closer]] = (start + (first - 1) * step)[closer]
        high[narrow[closer]] = (start + (last + 2) * step)[closer]
        narrow = narrow[closer & (last - first < 4)]
    margin = (high - low) / 4
    return low - margin, high + margin


def _moments(values: np.ndarray, span: Range, rows: float) -> Summing[Moments]:
    """Sums of values clipped to a range, which is narrowed while the noise hides their variance."""
    middle, radius = (span[0] + span[1]) / 2, (span[1] - span[0]) / 2
    mean, std, present = middle.copy(), np.zeros_like(middle), np.ones_like(middle)
    unsure = np.flatnonzero(radius > 0)
    for _ in range(_MAX_PASSES):
        if not len(unsure):
            break
        unit = np.clip((values[:, unsure] - middle[unsure]) / radius[unsure], -1, 1)
        known = ~np.isnan(unit)
        unit[~known] = 0
        sums = np.stack([known.sum(axis=0), unit.sum(axis=0), np.einsum("ij,ij->j", unit, unit)])
        sensitivity = math.sqrt(sums.size)
        total = yield Contribution(
            Kind.MOMENTS, sums, sensitivity, min_noise=1, share=0.4 / _MAX_PASSES
        )
        count = np.maximum(total.values[0], 1)
        first = np.clip(total.values[1] / count, -1, 1)
        variance_noise = total.noise / count
        variance = np.clip(
            total.values[2] / count - first**2, variance_noise, np.maximum(1, variance_noise)
        )
        variance[(variance < 1e-9) | (count < (MIN_SUPPORT if total.noise else 0))] = 0
        mean[unsure] = middle[unsure] + first * radius[unsure]
        std[unsure] = np.sqrt(variance) * radius[unsure]
        present[unsure] = np.minimum(count / rows, 1)

        shrink = 4 * np.sqrt(variance + 2 * variance_noise)
        hidden = (variance < 20 * variance_noise) & (shrink < 0.8)
        unsure = unsure[hidden]
        middle[unsure], radius[unsure] = mean[unsure], radius[unsure] * shrink[hidden]
    return Moments(mean=mean, std=std, present=present)

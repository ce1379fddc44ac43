"""How much each column alone says about the class: Pearson's χ² test, on noisy counts."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from dksvd.aggregation.contribution import Contribution, Kind, Sum
from dksvd.engine.stage import Summing

QUARTILES = 0.25, 0.5, 0.75
_BINS = 6  # four between the quartiles, one for zero, which often means absent, and one for gaps
_MAX_GROUPS = 8  # more classes than this share their counts
_FALSE_ALARMS = 0.01  # the chance that any of the columns is significant by luck


@dataclass(frozen=True)
class Relevance:
    significant: np.ndarray
    # Each column's χ² beyond chance. Those that are not significant all get their mean.
    evidence: np.ndarray


def measure_relevance(
    values: np.ndarray, labels: np.ndarray, learned: np.ndarray, quartiles: np.ndarray
) -> Summing[Relevance]:
    """Of (rows, columns), with NaN where missing. quartiles is (columns, 3)."""
    width, groups = values.shape[1], min(_MAX_GROUPS, learned.sum())
    bins = sum((values > edge).view(np.uint8) for edge in quartiles.T.astype(values.dtype))
    bins = np.where(values == 0, np.uint8(_BINS - 2), bins)
    bins[np.isnan(values)] = _BINS - 1
    group = np.where(learned, (np.cumsum(learned) - 1) % groups, -1)[labels]
    counts = np.zeros((width, groups, _BINS))
    for number in range(groups):
        cells = bins[group == number] + _BINS * np.arange(width)
        counts[:, number] = np.bincount(cells.ravel(), minlength=width * _BINS).reshape(width, -1)
    total = yield Contribution(Kind.HISTOGRAMS, counts, math.sqrt(width), min_noise=1)

    statistic, freedom = _chi_square(total)
    significant = chdtrc(np.maximum(freedom, groups - 1), statistic) < _FALSE_ALARMS / width
    excess = statistic - freedom
    usual = max(0, excess[~significant].sum()) / max(1, (~significant).sum())
    return Relevance(significant, np.where(significant, excess, usual))


def _chi_square(total: Sum) -> tuple[np.ndarray, np.ndarray]:
    """Each column's statistic, and its mean if the column says nothing."""
    counts = total.values.astype(float)
    rows = np.maximum(counts.sum(axis=(0, 2))[:, None] / len(counts), 1)
    shares, in_bin = rows / rows.sum(), counts.sum(axis=1, keepdims=True)
    expected, bin_shares = shares * in_bin.clip(0), (in_bin / rows.sum()).clip(0, 1)
    # A count's noise also enters its bin's total, from which its expected value is taken.
    noise_gain = (1 - 2 * shares + len(shares) * shares**2) / (1 - shares)
    by_chance = (1 - shares) * (expected * (1 - bin_shares) + noise_gain * total.noise**2)
    # Even without noise, a row or two in a nearly empty cell must not seem significant.
    scale = expected + noise_gain * max(1, total.noise) ** 2
    squares = (counts - shares * in_bin) ** 2
    return (squares / scale).sum(axis=(1, 2)), (by_chance / scale).sum(axis=(1, 2))

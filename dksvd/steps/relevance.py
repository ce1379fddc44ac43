"""How much each column alone says about the class: Pearson's χ² test, on noisy counts."""

import math

import numpy as np
from scipy.special import gammaln, softmax

from dksvd.aggregation.contribution import Contribution, Kind, Sum
from dksvd.engine.stage import Summing

QUARTILES = 0.25, 0.5, 0.75
_BINS = 6  # four between the quartiles, one for zero, which often means absent, and one for gaps
MAX_GROUPS = 8  # more classes than this share their counts
_EVIDENCE_GRID, _EM_STEPS = np.append(0, 2.0 ** np.arange(-2, 16, 0.5)), 100
_MIN_STATISTIC = 0.01  # a constant column has none, and no logarithm


def measure_relevance(
    values: np.ndarray, labels: np.ndarray, learned: np.ndarray, quartiles: np.ndarray
) -> Summing[np.ndarray]:
    """Each column's evidence: how far its χ² truly exceeds that of a column which says nothing.

    values is (rows, columns), with NaN where missing, and quartiles is (columns, 3).
    """
    width, groups = values.shape[1], min(MAX_GROUPS, learned.sum())
    lower, median, upper = quartiles.T.astype(values.dtype)
    # With ≥ at the median, a value that fills all three quartiles still has a bin of its own.
    bins = (values > lower).view(np.uint8) + (values >= median) + (values > upper)
    bins[values == 0] = _BINS - 2
    bins[np.isnan(values)] = _BINS - 1
    # Classes share a group at random, since their order may follow the very columns that tell.
    of_classes = np.full(len(learned), -1)
    of_classes[learned] = np.random.default_rng(0).permutation(learned.sum()) % groups
    group = of_classes[labels]
    counts = np.zeros((width, groups, _BINS))
    for number in range(groups):
        cells = bins[group == number] + _BINS * np.arange(width)
        counts[:, number] = np.bincount(cells.ravel(), minlength=width * _BINS).reshape(width, -1)
    total = yield Contribution(Kind.HISTOGRAMS, counts, math.sqrt(width), min_noise=1)
    statistic, freedom = _chi_square(total)
    return _shrunk(statistic, np.maximum(freedom, groups - 1))


def _shrunk(statistic: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Posterior means by empirical Bayes, since some of many columns look telling by luck.

    The evidence is a χ²'s noncentrality. Its prior is fitted to all the columns, by expectation
    maximisation, with a gamma distribution of the same mean and variance as the likelihood.
    """
    means = freedom[:, None] + _EVIDENCE_GRID
    rates = means / (2 * (means + _EVIDENCE_GRID))
    shapes, scaled = means * rates, np.maximum(statistic, _MIN_STATISTIC)[:, None] * rates
    likelihoods = softmax(shapes * np.log(scaled) - scaled - gammaln(shapes), axis=1)
    prior = np.ones(len(_EVIDENCE_GRID))
    for _ in range(_EM_STEPS):
        prior *= (likelihoods / (likelihoods @ prior)[:, None]).mean(axis=0)
    return likelihoods @ (prior * _EVIDENCE_GRID) / (likelihoods @ prior)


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

"""Platt scaling of two classes under --epsilon, from a histogram.

The noise leaves a private model's scores too flat or too steep, and off centre. A row is in one
cell of the histogram, so its sum costs far less of the budget than a grid of losses would.
"""

import numpy as np
from scipy.special import expit

from dksvd.aggregation.contribution import Contribution, Kind, Sum
from dksvd.engine.stage import Summing

_CENTERS = np.arange(-8.0, 8.5, 0.75)  # in logits from the prevalence
# Normal priors about zero for the intercept and the slope, where every row gets the prevalence.
_PRIOR_PRECISIONS = np.array([0.25, 1.0])
_HISTOGRAM_SHARE = 0.6  # of the privacy budget
_INTERCEPT_STD = 0.3  # how far the histogram's intercept is usually off, in logits
_MIN_STANDARD_ERRORS = 2.0
_ITERATIONS, _MAX_MOVE = 40, 0.5


def fit_risks(
    scores: np.ndarray, positive: np.ndarray, prevalence: float
) -> Summing[tuple[float, float]]:
    """The intercept and slope that turn scores into log-odds, both less the prevalence's."""
    bins = np.searchsorted((_CENTERS[1:] + _CENTERS[:-1]) / 2, scores)
    own = np.bincount(2 * bins + positive, minlength=2 * len(_CENTERS)).reshape(-1, 2)
    counts = yield Contribution(Kind.VALIDATION, own.astype(float), 1, 1, _HISTOGRAM_SHARE)
    intercept, slope = _regress(counts, prevalence)

    # Bins with few cases drown in the noise. One more sum makes the mean risk right over them all.
    errors = positive - expit(prevalence + intercept + slope * scores)
    missed = yield Contribution(
        Kind.VALIDATION, errors.sum(keepdims=True), 1, 1, 1 - _HISTOGRAM_SHARE
    )
    risks = expit(prevalence + intercept + slope * _CENTERS)
    curvature = max(1.0, counts.values.sum(axis=1) @ (risks * (1 - risks)))
    move = missed.values[0] / (curvature + (missed.noise / _INTERCEPT_STD) ** 2 / curvature)
    return intercept + float(np.clip(move, -_MAX_MOVE, _MAX_MOVE)), slope


def _regress(counts: Sum, prevalence: float) -> tuple[float, float]:
    """Logistic regression on the bins. Each counts as far as its rows outweigh its noise."""
    positives, rows = counts.values[:, 1], counts.values.sum(axis=1)
    sure_rows = np.maximum(rows - 2 * counts.noise, 0)
    terms, fitted = np.column_stack([np.ones_like(_CENTERS), _CENTERS]), np.zeros(2)
    for _ in range(_ITERATIONS):
        risks = expit(prevalence + terms @ fitted)
        variances = risks * (1 - risks)
        noise = counts.noise**2 * (1 - 2 * variances)
        weights = sure_rows * variances / (sure_rows * variances + noise)
        gradient = terms.T @ (weights * (rows * risks - positives)) + _PRIOR_PRECISIONS * fitted
        hessian = terms.T * (weights * rows * variances) @ terms + np.diag(_PRIOR_PRECISIONS)
        move = np.linalg.solve(hessian, gradient)
        fitted -= move * _MAX_MOVE / max(_MAX_MOVE, np.abs(move).max())
    # A slope that the noise could have made is drawn to zero, where every row gets the prevalence.
    # The fourth power leaves a clear slope nearly as it is.
    doubtful = _MIN_STANDARD_ERRORS * np.sqrt(np.linalg.inv(hessian)[1, 1])
    intercept, slope = (fitted * (1 - (doubtful / max(doubtful, fitted[1])) ** 4)).tolist()
    return intercept, slope

"""The ridge classifier, which carries what a dictionary learns badly: a faint linear signal.

It is fitted in its discriminant form, W = (S + λI)⁻¹M, with M the class means and S the scatter
about them, so that its scores are log-odds. Calibration decides how much they count.
"""

import math
from functools import partial

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind, clip_factors
from dksvd.engine.site import Part, Site
from dksvd.engine.stage import Stage, Summing, shared_random
from dksvd.engine.state import State
from dksvd.methods.dictionary.class_dictionaries import class_rates, means_batch
from dksvd.methods.dictionary.outliers import drops_outliers, fits_own_class
from dksvd.models.dictionary import Ridge

# Wider rows have only the strongest axes of their scatter summed, found by subspace iteration.
_WHOLE_WIDTH, _AXES, _PASSES = 320, 96, 3
_LONGEST = math.sqrt(0.5)  # of a row's distance from its class mean, in the scatter
_MEANS_SHARE = 0.3
# With fewer rows for each feature, even a linear classifier memorises outliers. With more, leaving
# them out would only bias the means of classes that overlap.
_SAFE_ROWS_PER_FEATURE = 10


def fit_ridge(site: Site, state: State, part: Part) -> Summing[State]:
    assert state.classifier is not None and state.census is not None
    classifier, width = state.classifier, state.classifier.scaler.width
    rates = class_rates(state, classifier.sizes, means_batch(site.job, width))
    rows = site.rows(state, part).sample(rates, state.step)
    scaled, labels = rows.scaled(classifier.scaler), rows.labels
    if drops_outliers(site.job) and state.census.training.sum() < _SAFE_ROWS_PER_FEATURE * width:
        kept = fits_own_class(classifier, scaled, labels, classifier.sparsity)
        scaled, labels = scaled[kept], labels[kept]

    means, count = yield from _class_means(scaled, labels, classifier.sizes > 0)
    offsets = scaled - means[labels]
    offsets *= clip_factors(np.linalg.norm(offsets, axis=1), _LONGEST)[:, None]
    axes, strengths, trace, noise = yield from _scatter(offsets, shared_random(site.job, state))

    # The first term counts when features outnumber rows; the second outweighs the noise.
    penalty = 0.05 * trace / count + 0.7 * noise * math.sqrt(len(strengths)) + 1e-3
    elsewhere = max(0, trace - strengths.sum()) / max(1, width - len(strengths))
    center = state.census.counts @ means / state.census.counts[classifier.sizes > 0].sum()
    apart = (means - center).T
    along = axes.T @ apart
    weights = axes @ (along / (strengths[:, None] + penalty))
    weights = count * (weights + (apart - axes @ along) / (elsewhere + penalty))
    shares = np.maximum(state.census.counts, 1) / state.census.counts.sum()
    intercept = np.log(shares) - np.einsum("cf,fc->c", (means + center) / 2, weights)
    ridge = Ridge(weights=weights.astype(np.float32), intercept=intercept)
    return state.replace(classifier=classifier.replace(ridge=ridge))


def _class_means(
    rows: np.ndarray, labels: np.ndarray, learned: np.ndarray
) -> Summing[tuple[np.ndarray, float]]:
    """The mean of each class, zero unless it is learned, and the rows behind them all."""
    blur = 1 / math.sqrt(rows.shape[1])
    members = [rows[labels == label] for label in np.flatnonzero(learned)]
    # Counts go in units of the blur, so that their noise is one row too.
    sums = np.stack([np.append(own.sum(axis=0, dtype=float), blur * len(own)) for own in members])
    total = yield Contribution(Kind.CLASS_MEANS, sums, math.hypot(1, blur), blur, _MEANS_SHARE)
    counts = np.maximum(total.values[:, -1:] / blur, max(1, 3 * total.noise / blur))
    means = np.zeros((len(learned), rows.shape[1]), np.float32)
    means[learned] = total.values[:, :-1] / counts
    return means, float(counts.sum())


def _scatter(
    offsets: np.ndarray, random: np.random.Generator
) -> Summing[tuple[np.ndarray, np.ndarray, float, float]]:
    """Axes as columns, the scatter along each, the scatter in all, and the noise in each sum."""
    width, passes = offsets.shape[1], _passes(offsets.shape[1])
    squares = np.einsum("ij,ij->j", offsets, offsets)
    bound, blur = math.sqrt(2) * _LONGEST**2, _LONGEST**2 / math.sqrt(width)
    image = random.standard_normal((width, _AXES))
    for _ in range(passes):
        basis = np.linalg.qr(image)[0] if passes > 1 else np.eye(width)
        along = offsets @ basis.astype(np.float32) if passes > 1 else offsets
        sums = np.column_stack([offsets.T @ along, squares])
        total = yield Contribution(Kind.COVARIANCE, sums, bound, blur, (1 - _MEANS_SHARE) / passes)
        image = total.values[:, :-1].astype(float)
    within = basis.T @ image
    strengths, turn = np.linalg.eigh((within + within.T) / 2)
    trace = max(0.0, float(total.values[:, -1].sum()))
    return basis @ turn, np.maximum(strengths, 0), trace, total.noise


def _passes(width: int) -> int:
    return 1 if width <= _WHOLE_WIDTH else _PASSES


def ridge_stage(state: State, part: Part, repeats: int = 1) -> Stage:
    sums = 1 + _passes(state.classifier.scaler.width if state.classifier else 0)
    step = partial(fit_ridge, part=part)
    return Stage("ridge classifier", step, repeats, 0.1, sums, skip=lambda job, state: state)

"""The ridge classifier, which carries what a dictionary learns badly: a faint linear signal.

It is fitted in its discriminant form, W = (S + λI)⁻¹M, with M the class means and S the scatter
about them, so that its scores are log-odds. Calibration decides how much they count.
"""

import math
from functools import partial

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind, clip_factors
from dksvd.aggregation.layout import Layout
from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Part, Site
from dksvd.engine.stage import Stage, Summing, shared_random
from dksvd.engine.state import Census, State
from dksvd.methods.dictionary.class_dictionaries import class_rates
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.methods.dictionary.outliers import fits_own_class
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.linear import LinearClassifier
from dksvd.models.scaler import Scaler

# Wider rows have only the strongest axes of their scatter summed, found by subspace iteration.
_MAX_WHOLE_WIDTH, _AXES, _PASSES = 320, 96, 3
_MAX_OFFSET = math.sqrt(0.5)  # of a row from its class mean, in the scatter
_BUDGET, _MEANS_SHARE = 0.1, 0.3
# One part of the penalty counts when features outnumber rows, and the other outweighs the noise.
_PENALTY_PER_VARIANCE, _PENALTY_PER_NOISE = 0.05, 0.7
# With fewer rows for each feature, even a linear classifier memorises outliers. With more, leaving
# them out would only bias the means of classes that overlap.
_SAFE_ROWS_PER_FEATURE = 10


def fit_ridge(job: DictionaryMethod, part: Part, site: Site, state: State) -> Summing[State]:
    classifier, census = state[DictionaryClassifier], state[Census]
    scaler, width = classifier.extractor, classifier.extractor.width
    rates = class_rates(state, classifier.sizes, job.profile.mean_batch_share * batch_limit(width))
    rows = site.rows(state, part).sample(rates, state.step)
    scaled, labels = rows.extracted(scaler), rows.labels
    if job.profile.drops_outliers and census.training.sum() < _SAFE_ROWS_PER_FEATURE * width:
        kept = fits_own_class(classifier, scaled, labels, classifier.sparsity)
        scaled, labels = scaled[kept], labels[kept]

    means, count = yield from _class_means(scaler, scaled, labels, census.learned)
    offsets = scaled - means[labels]
    offsets *= clip_factors(np.linalg.norm(offsets, axis=1), _MAX_OFFSET)[:, None]
    axes, eigenvalues, trace, noise = yield from _scatter(
        scaler, offsets, shared_random(job, state)
    )

    penalty = _PENALTY_PER_VARIANCE * trace / count + 1e-3
    penalty += _PENALTY_PER_NOISE * noise * math.sqrt(len(eigenvalues))
    # The scatter along each of the axes that were not summed is taken to be the same.
    other_eigenvalue = max(0, trace - eigenvalues.sum()) / max(1, width - len(eigenvalues))
    center = census.counts @ means / census.counts[census.learned].sum()
    centered = (means - center).T
    along = axes.T @ centered
    weights = axes @ (along / (eigenvalues[:, None] + penalty))
    weights = count * (weights + (centered - axes @ along) / (other_eigenvalue + penalty))
    intercept = census.log_shares - np.einsum("cf,fc->c", (means + center) / 2, weights)
    weights = weights.astype(np.float32)
    return state.having(LinearClassifier(extractor=scaler, weights=weights, intercept=intercept))


def _class_means(
    scaler: Scaler, rows: np.ndarray, labels: np.ndarray, learned: np.ndarray
) -> Summing[tuple[np.ndarray, float]]:
    """The mean of each class, zero unless it is learned, and the rows behind them all."""
    noise = 1 / math.sqrt(rows.shape[1])
    members = [rows[labels == label] for label in np.flatnonzero(learned)]
    # Counts are scaled down by the noise, so that their own noise is one row too.
    sums = np.stack([np.append(own.sum(axis=0, dtype=float), noise * len(own)) for own in members])
    layouts = (Layout(scaler, series="class means"),)
    total = yield Contribution(
        Kind.CLASS_MEANS, sums, math.hypot(1, noise), noise, _MEANS_SHARE, layouts=layouts
    )
    counts = np.maximum(total.values[:, -1:] / noise, max(1, 3 * total.noise / noise))
    means = np.zeros((len(learned), rows.shape[1]), np.float32)
    means[learned] = total.values[:, :-1] / counts
    return means, float(counts.sum())


def _scatter(
    scaler: Scaler, offsets: np.ndarray, random: np.random.Generator
) -> Summing[tuple[np.ndarray, np.ndarray, float, float]]:
    """Its eigenvectors as columns, its eigenvalues, its trace, and the noise in each sum."""
    width, passes = offsets.shape[1], _passes(offsets.shape[1])
    squares = np.einsum("ij,ij->j", offsets, offsets)
    sensitivity, noise = math.sqrt(2) * _MAX_OFFSET**2, _MAX_OFFSET**2 / math.sqrt(width)
    # A column of the scatter shows a row that is alone in having that feature.
    layouts = (Layout(scaler, np.transpose, centered=True),)
    image, share = random.standard_normal((width, _AXES)), (1 - _MEANS_SHARE) / passes
    for _ in range(passes):
        basis = np.linalg.qr(image)[0] if passes > 1 else np.eye(width)
        along = offsets @ basis.astype(np.float32) if passes > 1 else offsets
        sums = np.column_stack([offsets.T @ along, squares])
        total = yield Contribution(
            Kind.COVARIANCE, sums, sensitivity, noise, share, layouts=layouts
        )
        image = total.values[:, :-1].astype(float)
    within = basis.T @ image
    eigenvalues, rotation = np.linalg.eigh((within + within.T) / 2)
    trace = max(0.0, float(total.values[:, -1].sum()))
    return basis @ rotation, np.maximum(eigenvalues, 0), trace, total.noise


def _passes(width: int) -> int:
    return 1 if width <= _MAX_WHOLE_WIDTH else _PASSES


def ridge_stage(job: DictionaryMethod, state: State, part: Part) -> Stage:
    classifier = state.get(DictionaryClassifier)
    sums = 1 + _passes(classifier.extractor.width if classifier else 0)
    step = partial(fit_ridge, job, part)
    return Stage("ridge classifier", step, 1, _BUDGET, sums, skip=lambda state: state)

"""The calibrations that are plausible for dictionaries, alone or with the ridge classifier."""

from itertools import product

import numpy as np

from dksvd.engine.job import Job
from dksvd.engine.state import Census, State
from dksvd.models.linear import LinearClassifier
from dksvd.steps.calibration import Grid

_INVERSE_TEMPERATURES = 2.0 ** np.array([-4, -3, -2, -1, *np.arange(-0.5, 6.5, 0.5)])
# With no second weight to make up the difference, half an octave is too coarse a step.
_FINE_INVERSE_TEMPERATURES = 2.0 ** np.arange(-4, 6.1, 0.125)
_RIDGE_WEIGHTS = np.array([0, 0.03, 0.08, 0.16, 0.3, 0.5, 0.8, 1.3, 2])
_PRIOR_OFFSETS, _PRIOR_STD = np.array([-0.5, -0.25, 0, 0.25, 0.5]), 0.25
_UNEVEN_LOG_SHARE = -0.4  # classes whose sizes differ by less need no search for their weight
# Each predictor is about calibrated alone: the dictionaries at this inverse temperature, and the
# ridge classifier at a weight of one. Both use the same rows, so in these units their weights
# should add up to a little under one.
_USUAL_INVERSE_TEMPERATURE, _USUAL_TOTAL = 8.0, 0.7
_MAX_TRUSTED_ROWS_PER_FEATURE = 8


def dictionary_grid(job: Job, state: State, prior_weight: float = 0.0) -> Grid:
    """prior_weight is the expected weight of the class shares: zero if the scores hold them."""
    census, ridge = state[Census], state.get(LinearClassifier)
    uneven = census.log_shares[census.learned].min() < _UNEVEN_LOG_SHARE
    axes = [
        _INVERSE_TEMPERATURES if ridge else _FINE_INVERSE_TEMPERATURES,
        _RIDGE_WEIGHTS if ridge else np.zeros(1),
        _PRIOR_OFFSETS if uneven else np.zeros(1),
    ]
    if job.epsilon:  # each candidate costs budget
        axes = [_INVERSE_TEMPERATURES[5:-2:2], axes[1][:7:2], np.zeros(1)]
    inverse_temperature, ridge_weight, offset = np.array(list(product(*axes))).T

    dictionary_weight = inverse_temperature / _USUAL_INVERSE_TEMPERATURE
    total = (dictionary_weight + ridge_weight) / _USUAL_TOTAL
    log_prior = -(np.log2(total) ** 2 + (offset / _PRIOR_STD) ** 2) / 2
    if not ridge:
        return Grid(np.column_stack([inverse_temperature, prior_weight + offset]), log_prior)
    # With far more features than rows, atoms are mostly noise, and few rows are left to say so.
    rows_per_feature = census.counts.sum() / ridge.extractor.width
    log_prior -= dictionary_weight / rows_per_feature
    if not census.validation_share and not job.epsilon:
        # With no rows to ask, trust the dictionaries as far as there are rows for each feature.
        log_prior -= 2 * ridge_weight * min(_MAX_TRUSTED_ROWS_PER_FEATURE, rows_per_feature)
    weights = np.column_stack([inverse_temperature, ridge_weight, prior_weight + offset])
    return Grid(weights, log_prior)

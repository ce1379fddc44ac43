"""Odds ratios, with Wald intervals that allow for the noise in the sums."""

import math
from functools import partial

import numpy as np

from dksvd.aggregation.contribution import Sum
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, spending
from dksvd.engine.state import Census, State
from dksvd.methods.tabular.columns import describe_columns
from dksvd.methods.tabular.design import Role
from dksvd.methods.tabular.newton import Batch, Curvature, Fit, Schedule
from dksvd.methods.tabular.outputs import Outputs
from dksvd.models.basis import PiecewiseLinear
from dksvd.models.explanation import Explanation, OddsRatio
from dksvd.models.linear import LinearClassifier

_Z_95 = 1.96
_MAX_LOG_ERROR = 3.0  # a wider interval spans five orders of magnitude, and says nothing
_MAX_LOG_RATIO = 700.0  # its exponential still fits a float
# Of the gradient's sum. With those of the fit, they stay within what repetition_factor allows.
_REPEATS = 24
_HESSIAN_SHARE = 0.4


def odds_stage(schedule: Schedule) -> Stage:
    def skip(state: State) -> State:
        return state.noting("A site left before the odds ratios were summed, so there are none.")

    return Stage(
        "odds ratios", partial(_estimate, schedule), budget=2, sums=1 + _REPEATS, skip=skip
    )


def _estimate(schedule: Schedule, site: Site, state: State) -> Summing[State]:
    """One last Newton step, whose error is a known function of the noise in its own sums."""
    outputs, model, fit = Outputs(state[Census]), state[LinearClassifier], state[Fit]
    if len(outputs) > 1:
        return state.noting("Odds ratios need two classes: merge some with --label-map.")
    batch, weights = Batch(schedule, "learning", site, state), model.weights[:, outputs.classes]
    curvature = yield from spending(_HESSIAN_SHARE, batch.curvature(weights, shared=True))
    sums = []
    for _ in range(_REPEATS):
        sums.append((yield from spending((1 - _HESSIAN_SHARE) / _REPEATS, batch.gradient(weights))))
    gradient = np.mean([own.values[0] for own in sums], axis=0) + fit.penalties * weights[:, 0]
    noise = sums[0].noise / math.sqrt(_REPEATS)
    move, errors = _move_and_errors(curvature, Sum(gradient, noise), fit.penalties.min())
    weights = weights + move[:, None]
    ratios = _odds_ratios(state, weights[:, 0], errors)
    if unknown := sum(ratio.ratio is None for ratio in ratios):
        state = state.noting(
            f"{unknown} odds ratios are unknown: their terms repeat other columns, or have too few "
            "rows to stand out from the noise."
        )
    model = model.replace(weights=outputs.for_all_classes(weights))
    return state.having(model, Explanation(odds_ratios=ratios))


def _move_and_errors(
    curvature: Curvature, gradient: Sum, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's move, and the standard error of each weight after it.

    Along an axis whose curvature the noise alone could explain, the rows may say nothing. There the
    weights stay, and only the penalty limits their error.
    """
    values, axes = curvature.values[0], curvature.vectors[0]
    known = values > curvature.noise + penalty
    # Noise spreads the eigenvalues. Taking this off undoes, to second order, what it adds to each
    # inverse, and errs towards wider intervals.
    lowered = values - (curvature.noise / 2) ** 2 / np.where(known, values, np.inf)
    inverse = 1 / (np.where(known, lowered, 0) + penalty)
    move = -axes @ (known * (axes.T @ gradient.values) / (np.abs(values) + penalty))
    variances = inverse + known * (gradient.noise * inverse) ** 2
    return move, np.sqrt(axes**2 @ variances)


def _odds_ratios(state: State, weights: np.ndarray, errors: np.ndarray) -> tuple[OddsRatio, ...]:
    design, encoding = state[Fit].design, state.encoding
    basis, ratios = design.extractor, []
    assert isinstance(basis, PiecewiseLinear)
    categories = dict(zip(encoding.columns.texts, encoding.categories, strict=True))
    for column in describe_columns(state):
        places = basis.source - column.source
        own = (
            (places >= 0) & (places < max(1, len(column.shares))) & (design.roles != Role.CONSTANT)
        )
        for at in np.flatnonzero(own):
            term = "per unit" if design.roles[at] == Role.LINE else "missing"
            if design.roles[at] == Role.CATEGORY:
                names = categories[column.name]
                term = f"{names[places[at]]} vs {names[column.shares.argmax()]}"
            logs = basis.gain[at] * (weights[at] + _Z_95 * errors[at] * np.array([0, -1, 1]))
            ratio, *interval = np.exp(logs.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)).tolist()
            found = OddsRatio(column=column.name, term=term, ratio=ratio, interval=interval)
            unknown = errors[at] > _MAX_LOG_ERROR
            ratios.append(found.replace(ratio=None, interval=None) if unknown else found)
    return tuple(ratios)

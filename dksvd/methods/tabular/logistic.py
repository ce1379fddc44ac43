"""Logistic regression: on a curve for each column of a table, or on a dense row as it is."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from dksvd.base.errors import Refusal
from dksvd.engine.job import Job, option
from dksvd.engine.site import Part
from dksvd.engine.stage import Stage, local_stage
from dksvd.engine.state import Census, State
from dksvd.methods.method import Demand, Method
from dksvd.methods.tabular import columns
from dksvd.methods.tabular.design import Design, Role, curved_design, dense_design, straight_design
from dksvd.methods.tabular.newton import (
    MAX_BATCH_VALUES,
    MAX_HESSIAN_WIDTH,
    Fit,
    Schedule,
    newton_step,
)
from dksvd.methods.tabular.odds import odds_stage
from dksvd.methods.tabular.outputs import Outputs
from dksvd.methods.tabular.ranking import Ranking, ranking_stage
from dksvd.methods.tabular.weighing import weighing_stages
from dksvd.models.basis import PiecewiseLinear
from dksvd.models.linear import LinearClassifier
from dksvd.models.quantiles import Quantiles

# A column gets the cube root of the rows in knots, within this range. They are fewer if all the
# columns together would have too many for a quick Hessian.
_KNOTS_RANGE, _PRIVATE_KNOTS, _MAX_RAMPS = (6, 24), 8, 400

# The first penalties are precisions: at 4, a column moves the log-odds by about a half.
_PENALTIES = {Role.CONSTANT: 0.01, Role.LINE: 2, Role.BEND: 2, Role.CATEGORY: 4, Role.MISSING: 2}
_PENALTIES[Role.ENCODED] = 0.5
_DENSE_PENALTY = 0.02  # rows of length one need far larger weights
_STRAIGHT_PENALTY = 0.01  # only so that a term which separates the classes stays finite

_CURVED = Schedule(steps=5, gradients=4, clip=2)
_STRAIGHT = Schedule(steps=5, gradients=6, clip=6, adapts=False, screens=False)
_DENSE = Schedule(steps=4, gradients=20, clip=1.5)
_MANY_CLASSES_GRADIENTS = 8  # their Hessians leave more to the momentum
# Under --epsilon, short gradients keep the noise low, and the mean of most iterates sheds it.
_PRIVATE = Schedule(
    steps=1,
    gradients=50,
    clip=0.6,
    adapts=False,
    max_logit_noise=2,
    averaged=0.75,
    usual_curvature=0.05,
)
_PRIVATE_STRAIGHT = replace(_PRIVATE, clip=2, usual_curvature=0)  # so as to bias no odds ratio
# A wide Hessian would be mostly noise, so dense rows take plain steps, and stop early.
_PRIVATE_DENSE = Schedule(
    steps=1,
    gradients=40,
    clip=0.4,
    sums_hessian=False,
    adapts=False,
    max_logit_noise=0.75,
    max_momentum=0.5,
    averaged=0.25,
)

_HESSIAN_COPIES = 10  # that a step holds at once


class Logistic(Method):
    NAME = "logistic"

    effects: Literal["curved", "linear"] = option(
        "curved", "logistic: a curve for each column, or straight lines, which give odds ratios"
    )

    @model_validator(mode="before")
    @classmethod
    def _odds_ratios_use_all_rows(cls, settings: Any) -> Any:
        if settings.get("effects") == "linear" and settings.get("test_share") is None:
            return settings | {"test_share": 0.0}
        return settings

    def stages(self, state: State) -> list[Stage]:
        if self.effects == "linear":
            schedule = _PRIVATE_STRAIGHT if self.epsilon else _STRAIGHT
            start = local_stage("straight lines", _start_straight)
            fitting = _fitting(_lasting(schedule, self.iterations), "learning")
            return [columns.STAGE, start, fitting, odds_stage(schedule)]
        return [
            *logistic_stages(self, state, self.iterations),
            *weighing_stages(self, state),
            refitting_stage(self, state),
        ]

    def demand(self, features: int, classes: int, state: State | None = None) -> Demand:
        usual = super().demand(features, classes)
        return replace(usual, memory_bytes=usual.memory_bytes + logistic_bytes(classes, state))


def logistic_bytes(classes: int, state: State | None) -> int:
    if state is None or (fit := state.get(Fit)) is None:
        return 0
    width = fit.design.extractor.width
    rows = min(state[Census].counts.sum(), MAX_BATCH_VALUES / width)
    hessians = _HESSIAN_COPIES * 8 * min(width, MAX_HESSIAN_WIDTH) ** 2
    return int(rows * (4 * width + 32 * classes) + hessians)


def logistic_stages(job: Job, state: State, steps: int | None = None) -> list[Stage]:
    """They leave a LinearClassifier that is fitted to the training rows."""
    counting = replace(columns.STAGE, repeats=int(state.get(Quantiles) is not None))
    start = local_stage("basis", partial(_start_curved, job))
    fitting = _fitting(_lasting(_schedule(job, state), steps), "train")
    return [counting, ranking_stage(job, state), start, fitting]


def refitting_stage(job: Job, state: State) -> Stage:
    """Once the validation rows have served, they join the others."""
    stage = _fitting(replace(_schedule(job, state), adapts=False), "learning")
    wanted = state[Census].validation_share > 0 and not job.epsilon
    return replace(stage, name="logistic regression on all rows", repeats=int(wanted))


def _schedule(job: Job, state: State) -> Schedule:
    if state.get(Quantiles) is None:
        return _PRIVATE_DENSE if job.epsilon else _DENSE
    if job.epsilon:
        return _PRIVATE
    if (fit := state.get(Fit)) and fit.design.extractor.width > MAX_HESSIAN_WIDTH:
        return replace(_CURVED, gradients=_DENSE.gradients)
    many = len(Outputs(state[Census])) > 1
    return replace(_CURVED, gradients=_MANY_CLASSES_GRADIENTS) if many else _CURVED


def _lasting(schedule: Schedule, steps: int | None) -> Schedule:
    return schedule if steps is None else replace(schedule, steps=steps)


def _fitting(schedule: Schedule, part: Part) -> Stage:
    step, sums = partial(newton_step, schedule, part), 1 + schedule.gradients
    return Stage("logistic regression", step, schedule.steps, sums=sums, skip=lambda state: state)


def _start_curved(job: Job, state: State) -> State:
    if state.get(Quantiles) is None:
        return _start(state, dense_design(state), _PENALTIES | {Role.LINE: _DENSE_PENALTY})
    knots = np.clip(np.cbrt(state[Census].training.sum()), *_KNOTS_RANGE)
    numbers = max(1, len(state.encoding.columns.ordinary_numbers))
    knots = np.clip(_MAX_RAMPS / numbers, 2, _PRIVATE_KNOTS if job.epsilon else knots)
    design = curved_design(state, columns.describe_columns(state), int(knots))
    return _start(state, design, _PENALTIES)


def _start_straight(state: State) -> State:
    if encoder := state.encoding.columns.pretrained:
        raise Refusal(f"--effects linear has no odds ratio for {encoder.column!r}: --ignore it")
    design = straight_design(state, columns.describe_columns(state))
    if design.extractor.width > MAX_HESSIAN_WIDTH:
        raise Refusal(
            f"--effects linear takes {MAX_HESSIAN_WIDTH:,} columns and categories at most"
        )
    return _start(state, design, dict.fromkeys(Role, _STRAIGHT_PENALTY))


def _start(state: State, design: Design, by_role: dict[Role, float]) -> State:
    """The model that gives every row the classes' shares."""
    outputs, penalties = Outputs(state[Census]), np.array([by_role[own] for own in design.roles])
    # A Hessian would estimate the penalties better, as it sees columns that matter only together.
    basis, ranking = design.extractor, state.get(Ranking)
    if ranking and isinstance(basis, PiecewiseLinear) and basis.width > MAX_HESSIAN_WIDTH:
        factors = np.maximum(1, ranking.precisions[basis.source] / by_role[Role.LINE])
        penalties *= np.where(design.roles == Role.CONSTANT, 1, factors)
    model = LinearClassifier(
        extractor=design.extractor,
        weights=outputs.for_all_classes(np.zeros((len(penalties), len(outputs)))),
        intercept=outputs.for_all_classes(outputs.prior),
    )
    return state.having(model, Fit(design=design, penalties=penalties, first_penalties=penalties))

"""From a job to its stages: set-up, the method's own, and evaluation."""

from dataclasses import replace
from functools import partial

from dksvd.aggregation.aggregator import Aggregator
from dksvd.data.columns import Columns
from dksvd.data.encoding import Encoding
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, budgeted
from dksvd.engine.state import Census, State
from dksvd.engine.trainer import Planner, Trainer
from dksvd.methods import Method
from dksvd.models.scaler import Moments
from dksvd.pipeline.folds import fold_stages
from dksvd.pipeline.model import Model
from dksvd.pipeline.validation import validation_stages
from dksvd.steps import census, columns, consistency, evaluation, explaining, images, vocabulary

# Shares of the privacy budget. The method gets what is left.
_NAMES, _COUNTS, _MOMENTS, _IMAGE_FEATURES = 0.01, 0.005, 0.08, 0.15
_CONSISTENCY, _EXPLANATION, _EVALUATION = 0.005, 0.01, 0.04


def first_state(job: Method, agreed: Columns) -> State:
    return State(encoding=Encoding(columns=agreed, label_map=job.label_map))


def make_trainer(
    job: Method, site: Site, aggregator: Aggregator, state: State, model: Model | None = None
) -> Trainer:
    """model is the one to evaluate, if that is the job."""
    plan: Planner = partial(plan_stages, job) if job.LEARNS else job.stages
    if model:
        plan = partial(validation_stages, job, model)
    elif job.cross_validated:
        plan = partial(fold_stages, job, site.sites, _training_stages)
    return Trainer(site, aggregator, plan, state)


def plan_stages(job: Method, state: State) -> list[Stage]:
    parts = [(_NAMES, [vocabulary.STAGE]), (_COUNTS, [census.STAGE])]
    if state.get(Census):
        patches = images.wanted(job, state.encoding.columns)
        parts.append((_IMAGE_FEATURES, [images.STAGE]) if patches else (_MOMENTS, [columns.STAGE]))
    if state.get(Moments):
        parts.append((_CONSISTENCY, [consistency.STAGE]))
        last = [(_EXPLANATION, [explaining.STAGE])] if explaining.wanted(state) else []
        last.append((_EVALUATION, [evaluation.STAGE]))
        left = 1 - sum(share for share, _ in parts + last)
        parts += [(left, job.stages(state)), *last]
    return budgeted(parts)


def _training_stages(job: Method, state: State, for_fold: bool) -> list[Stage]:
    """One training of a cross-validation. A fold's model is only scored, and never reported."""
    shared = [vocabulary.STAGE, evaluation.STAGE, *[consistency.STAGE, explaining.STAGE] * for_fold]
    dropped = {stage.name for stage in shared}
    return [
        replace(stage, budget=stage.budget / (1 - _NAMES - _EVALUATION))
        for stage in plan_stages(job, state)
        if stage.name not in dropped
    ]

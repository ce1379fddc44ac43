"""From a job to its stages: set-up, the method's own, and evaluation."""

from dataclasses import replace
from functools import partial

from dksvd.aggregation.aggregator import Aggregator
from dksvd.data.columns import Columns
from dksvd.data.encoding import Encoding
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage
from dksvd.engine.state import Census, State
from dksvd.engine.trainer import Trainer
from dksvd.methods import Method
from dksvd.models.scaler import Moments
from dksvd.steps import census, columns, consistency, evaluation, explaining, images, vocabulary

# Shares of the privacy budget. The method gets what is left.
_NAMES, _COUNTS, _MOMENTS, _IMAGE_FEATURES = 0.01, 0.005, 0.08, 0.15
_CONSISTENCY, _EXPLANATION, _EVALUATION = 0.005, 0.01, 0.01


def first_state(job: Method, agreed: Columns) -> State:
    return State(encoding=Encoding(columns=agreed, label_map=job.label_map))


def make_trainer(job: Method, site: Site, aggregator: Aggregator, state: State) -> Trainer:
    return Trainer(site, aggregator, partial(plan_stages, job), state)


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
    planned = []
    for share, stages in parts:
        weight = sum(stage.budget for stage in stages if stage.repeats)
        planned += [replace(s, budget=share * s.budget / weight) for s in stages if s.repeats]
    return planned

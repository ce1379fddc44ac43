"""From a job to its stages: set-up, the method's own, and evaluation."""

from dataclasses import replace
from functools import partial

import numpy as np

from dksvd.aggregation.aggregator import Aggregator
from dksvd.data.columns import Columns
from dksvd.data.encoding import Encoding
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, budgeted
from dksvd.engine.state import Census, State
from dksvd.engine.trainer import Planner, Trainer
from dksvd.methods import Method
from dksvd.models.quantiles import Quantiles
from dksvd.models.scaler import Moments
from dksvd.pipeline.folds import fold_stages
from dksvd.pipeline.model import Model
from dksvd.pipeline.validation import validation_stages
from dksvd.steps import (
    census,
    columns,
    consistency,
    evaluation,
    explaining,
    images,
    signals,
    vocabulary,
)

# Shares of the privacy budget. The method gets what is left.
_CLASS_NAMES, _CATEGORY_NAMES = 0.01, 0.05  # each column of text dilutes the latter
_COUNTS_PER_CLASS, _COUNTS_RANGE = 0.0006, (0.03, 0.05)  # many classes have few rows each
_MOMENTS, _ENCODED_MOMENTS, _IMAGE_FEATURES = 0.08, 0.02, 0.15
_CONSISTENCY, _EXPLANATION, _GROUP_TEST = 0.005, 0.01, 0.04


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
    encoding, naming = state.encoding, _names_share(job, state)
    counting = float(np.clip(_COUNTS_PER_CLASS * len(encoding.classes), *_COUNTS_RANGE))
    parts = [(naming, [vocabulary.STAGE]), (counting, [census.STAGE])]
    if state.get(Census) and images.wanted(job, encoding.columns):
        parts.append((_IMAGE_FEATURES, [images.STAGE]))
    elif state.get(Census):
        parts += _describing_parts(state)
    if state.get(Moments):
        parts.append((_CONSISTENCY, [consistency.STAGE]))
        last = [(_EXPLANATION, [explaining.STAGE])] if explaining.wanted(state) else []
        left = 1 - _test_share(job) - sum(share for share, _ in parts + last)
        test = replace(evaluation.STAGE, unused_rows=not _test_share(job))
        parts += [(left, job.stages(state)), *last]
        parts.append((_test_share(job) or 1 - naming - counting, [test]))
    return budgeted(parts)


def _describing_parts(state: State) -> list[tuple[float, list[Stage]]]:
    """Columns that turn out to be no signal get a table's whole share as well."""
    encoder = state.encoding.columns.pretrained
    one_sum = encoder and encoder.width == state.encoding.width
    table = (_ENCODED_MOMENTS if one_sum else _MOMENTS, [columns.STAGE])
    if not signals.possible(state.encoding):
        return [table]
    is_signal = state.get(Moments) and not state.get(Quantiles)
    return [(_MOMENTS, [signals.STAGE]), *([] if is_signal else [table])]


def _names_share(job: Method, state: State) -> float:
    unlisted = len(state.encoding.columns.texts) > len(job.levels)
    return _CATEGORY_NAMES if unlisted else _CLASS_NAMES


def _test_share(job: Method) -> float:
    """What evaluation takes from training's budget. A group may be in a site's test file too."""
    return 0.0 if job.group is None else _GROUP_TEST


def _training_stages(job: Method, state: State, for_fold: bool) -> list[Stage]:
    """One training of a cross-validation. A fold's model is only scored, and never reported."""
    shared = [vocabulary.STAGE, evaluation.STAGE, *[consistency.STAGE, explaining.STAGE] * for_fold]
    dropped = {stage.name for stage in shared}
    return [
        replace(stage, budget=stage.budget / (1 - _names_share(job, state) - _test_share(job)))
        for stage in plan_stages(job, state)
        if stage.name not in dropped
    ]

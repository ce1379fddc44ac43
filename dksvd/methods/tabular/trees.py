"""Boosted trees that start from logistic regression, and so learn what its curves leave over.

This file sizes the run and decides when to stop. The learning is in boosting.py.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.base.records import Tagged
from dksvd.engine.job import Job
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, local_stage
from dksvd.engine.state import Census, State
from dksvd.methods.method import Demand, Method
from dksvd.methods.tabular import columns
from dksvd.methods.tabular.boosting import MAX_BATCH_ROWS, Growing, Schedule, boost, scores_of
from dksvd.methods.tabular.logistic import logistic_bytes, logistic_stages, refitting_stage
from dksvd.methods.tabular.outputs import Outputs
from dksvd.methods.tabular.ranking import Ranking
from dksvd.methods.tabular.weighing import weighing_stages
from dksvd.models.linear import LinearClassifier
from dksvd.models.quantiles import Quantiles
from dksvd.models.trees import MISSING_BIN, BinnedColumn, Bins, BoostedTrees, mask_bytes

# A column gets a bin for so many rows, within a range that keeps a split's mask at 32 bytes. Where
# the columns are many of one kind, or under --epsilon, fewer bins gather less noise.
_ROWS_PER_BIN, _BINS_RANGE, _COARSE_BINS = 10, (8, 254), 12
# A value that fills more quantiles than this is shared by many rows. The span between two others
# is cut into so many parts at most.
_MAX_LOOSE_REPEATS, _MAX_PARTS = 2, 8
_ROWS_PER_LEAF, _DEPTH_RANGE = 100, (3, 5)  # each level doubles the length of the sums
# The logistic model fits its own rows too well to leave the trees much to see, so they start from
# this share of its scores.
_LINEAR_WEIGHT = 0.5
_USUAL = Schedule(trees=15, all_trees=195, learning_rate=0.1, penalty=12.0)
_MIN_STEPS, _MAX_STEPS = 4, 40  # the first few only make up for the logistic model's other share
# Each tree of a small table is partly noise. There many small steps give steadier risks.
_FULL_RATE_ROWS, _MIN_RATE_SHARE = 30_000, 0.4
# While a step cuts the validation loss by the first share, boosting goes on past the usual trees.
# At the second it keeps the full rate, and at the third there is more to learn than that could.
_STEADY_GAIN, _BRISK_GAIN, _FAST_GAIN = 0.0015, 0.01, 0.02
_FAST_RATE, _FAST_PENALTY = 0.3, 2.0
# Boosting stops after so many steps without a better validation loss. A loss that is within a few
# nats of the best is as good, and then more trees are steadier.
_PATIENCE, _TOLERANCE = 3, 2.0
_UNCHECKED_TREES = 90  # without validation rows
_PRIVATE, _PRIVATE_DEPTH = Schedule(trees=12, all_trees=12, learning_rate=0.3, penalty=10.0), 3
_PRIVATE_BUDGET = 0.4  # beside 1 for the logistic regression
# When to stop is the trees' main setting, so large tables spare more rows for it than usual.
_VALIDATION_SHARE, _MAX_VALIDATION_ROWS = 0.1, 10_000
_MAX_CHANGE, _MAX_LOSS = 2.0, 8.0  # the most that one row counts for in a check
_MIN_NOISE = 0.25  # as a share of that


class Checks(Tagged):
    """What the validation rows have said of the trees."""

    best_trees: int | None = None  # so many are kept; None before the first check
    excess: float = 0.0  # the total loss now, over the least
    idle_steps: int = 0  # since the least
    steps: int | None = None  # in all, once that is not the usual number
    gain: float = 0.0  # the share of the loss that the last step surely took off


class Trees(Method):
    NAME = "trees"

    def stages(self, state: State) -> list[Stage]:
        return [
            holding_out_stage(self),
            *tree_stages(self, state, self.iterations),
            *weighing_stages(self, state),
            *last_stages(self, state),
        ]

    def demand(self, features: int, classes: int, state: State | None = None) -> Demand:
        usual = super().demand(features, classes)
        return replace(usual, memory_bytes=usual.memory_bytes + tree_bytes(classes, state))


def tree_bytes(classes: int, state: State | None) -> int:
    """With those of the logistic regression."""
    own = 0
    if state and (trees := state.get(BoostedTrees)):
        rows = min(state[Census].counts.sum(), MAX_BATCH_ROWS)
        own = int(rows * (2 * trees.extractor.width + 64 * classes))
    return own + logistic_bytes(classes, state)


def tree_stages(job: Job, state: State, trees: int | None = None) -> list[Stage]:
    """They leave a LinearClassifier and BoostedTrees, whose scores add up."""
    schedule, checks = _PRIVATE if job.epsilon else _USUAL, state.get(Checks)
    if trees is None and not job.epsilon and not state[Census].validation_share:
        trees = _UNCHECKED_TREES
    usual, most = (trees, trees) if trees is not None else (schedule.all_trees, math.inf)
    steps = (checks and checks.steps) or math.ceil(usual / schedule.trees)
    step, sums = (
        partial(_boost_and_check, replace(schedule, all_trees=usual), most),
        schedule.trees + 1,
    )
    return [
        columns.STAGE,
        *(stage for stage in logistic_stages(job, state) if stage.name != columns.STAGE.name),
        local_stage("bins", partial(_start, job)),
        Stage("trees", step, steps, _PRIVATE_BUDGET, sums, skip=lambda state: state),
        local_stage("pruning", _keep_best),
    ]


def last_stages(job: Job, state: State) -> list[Stage]:
    """Once the validation rows have served, they join the others."""
    refitting, trees = refitting_stage(job, state), state.get(BoostedTrees)
    wanted = refitting.repeats and (trees is None or len(trees.columns) >= 2 * _USUAL.trees)
    step, sums = partial(boost, _USUAL, "learning"), _USUAL.trees
    more = Stage("trees on all rows", step, int(wanted), sums=sums, skip=lambda state: state)
    return [refitting, more]


def holding_out_stage(job: Job) -> Stage:
    return local_stage("validation rows", partial(_hold_out_more, job))


def _hold_out_more(job: Job, state: State) -> State:
    census = state[Census]
    if job.validation_share is not None or not census.validation_share:
        return state
    share = min(_VALIDATION_SHARE, _MAX_VALIDATION_ROWS / census.counts.sum())
    return state.having(census.replace(validation_share=max(share, census.validation_share)))


def _start(job: Job, state: State) -> State:
    rows, linear = state[Census].training.sum(), state[LinearClassifier]
    count = int(np.clip(rows / _ROWS_PER_BIN, *_BINS_RANGE))
    count = _COARSE_BINS if job.epsilon or state.get(Quantiles) is None else count
    # An encoder's features are left to the logistic regression, which does better with them.
    described = (
        own for own in columns.describe_columns(state) if own.sample.size + own.shares.size
    )
    binned = [_binned(column, count, rows) for column in described]
    # A column with one value could be split only by the noise.
    varied = [own for own in binned if own.size - (own.missing_bin != MISSING_BIN) > 1]
    inputs = linear.extractor.inputs
    bins = Bins(input_count=inputs, columns=varied or [BinnedColumn(source=0, missing_bin=1)])
    depth = int(np.clip(math.log2(max(1, rows / _ROWS_PER_LEAF)), *_DEPTH_RANGE))
    depth = _PRIVATE_DEPTH if job.epsilon else depth
    tested = np.zeros((depth + 1, 2**depth - 1), np.int32)
    right = np.zeros((*tested.shape, mask_bytes(bins)), np.uint8)
    linear_weight = 1.0 if job.epsilon else _LINEAR_WEIGHT
    trees = BoostedTrees(
        extractor=bins,
        columns=tested[:0],
        right=right[:0],
        leaves=np.zeros((0, 2**depth, linear.classes), np.float32),
        intercept=(1 - linear_weight) * linear.intercept,
    )
    ranking, sources = state.get(Ranking), [column.source for column in bins.columns]
    growing = Growing(
        columns=tested,
        right=right,
        gains=np.zeros((bins.width, bins.sizes.max())),
        merits=ranking.evidence[sources] if ranking else np.zeros(bins.width),
        linear_weight=linear_weight,
    )
    return state.having(trees, growing, Checks())


def _binned(column: columns.Column, count: int, rows: float) -> BinnedColumn:
    """Edges lie midway between distinct values, so that rounding moves no row across one."""
    if categories := len(column.shares):
        edges, usual = np.zeros(0), int(column.shares.argmax())
    else:
        values = _finer(column.sample, rows)
        edges = columns.thinned((values[:-1] + values[1:]) / 2, count - 1)
        usual = int(np.searchsorted(edges, np.median(column.sample)))
    return BinnedColumn(
        source=column.source,
        edges=edges.tolist(),
        categories=categories,
        missing_bin=MISSING_BIN if column.missing else 1 + usual,
    )


def _finer(sample: np.ndarray, rows: float) -> np.ndarray:
    """The distinct quantiles, and values between those that are not repeated.

    A column that is mostly one value has few quantiles left for all its others.
    """
    values, repeats = np.unique(sample, return_counts=True)
    loose = np.minimum(repeats[:-1], repeats[1:]) <= _MAX_LOOSE_REPEATS
    parts = int(np.clip(_MAX_LOOSE_REPEATS * rows / len(sample) / _ROWS_PER_BIN, 1, _MAX_PARTS))
    return np.union1d(values, np.linspace(values[:-1][loose], values[1:][loose], parts, False))


def _boost_and_check(schedule: Schedule, most: float, site: Site, state: State) -> Summing[State]:
    checks, before = state[Checks], state
    left = most - state.iteration * schedule.trees
    schedule = replace(schedule, trees=int(min(schedule.trees, left)))
    schedule = schedule if site.job.epsilon else _paced(schedule, state)
    state = yield from boost(schedule, "train", site, state)
    if site.job.epsilon or not state[Census].validation_share:
        return state

    rows, outputs = site.rows(state, "validation"), Outputs(state[Census])
    earlier, now = (
        outputs.losses(scores_of(site, own, "validation", rows), rows.labels)
        for own in (before, state)
    )
    own = np.clip([(now - earlier) / _MAX_CHANGE, now / _MAX_LOSS], -1, 1).sum(axis=1)
    total = yield Contribution(Kind.VALIDATION, own, math.sqrt(2), _MIN_NOISE)
    change, loss = (total.values * [_MAX_CHANGE, _MAX_LOSS]).tolist()
    sure_gain = (-change - 2 * _MAX_CHANGE * total.noise) / max(loss, 1)
    checks = _checked(checks, state, change, sure_gain, may_go_on=most == math.inf)
    rows_in_all = state[Census].counts.sum() * state[Census].validation_share
    return state.charting("validation loss", max(0, loss) / rows_in_all).having(checks)


def _paced(schedule: Schedule, state: State) -> Schedule:
    gain, rows = state[Checks].gain, state[Census].training.sum()
    if gain > _FAST_GAIN:
        return replace(schedule, learning_rate=_FAST_RATE, penalty=_FAST_PENALTY)
    if gain > _BRISK_GAIN or not state[Census].validation_share:
        return schedule
    slowing = np.clip(math.sqrt(rows / _FULL_RATE_ROWS), _MIN_RATE_SHARE, 1)
    return replace(schedule, learning_rate=float(slowing) * schedule.learning_rate)


def _checked(last: Checks, state: State, change: float, gain: float, may_go_on: bool) -> Checks:
    """change is that of the total validation loss in this step; gain is a share of that loss."""
    done, trees = state.iteration + 1, len(state[BoostedTrees].columns)
    excess = max(0.0, last.excess + change) if done > _MIN_STEPS else 0.0
    idle, steps = last.idle_steps + 1 if excess else 0, last.steps
    if idle >= _PATIENCE:
        steps = done
    elif may_go_on and trees >= _USUAL.all_trees:
        steps = min(_MAX_STEPS, done + (gain > _STEADY_GAIN))
    return Checks(
        best_trees=trees if excess < _TOLERANCE else last.best_trees,
        excess=excess,
        idle_steps=idle,
        steps=steps,
        gain=gain if done >= _MIN_STEPS - 1 else 0.0,
    )


def _keep_best(state: State) -> State:
    best = state[Checks].best_trees
    return state if best is None else state.having(state[BoostedTrees].first(best))

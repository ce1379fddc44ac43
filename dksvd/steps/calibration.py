"""Weighing the predictors on the validation rows, so that their scores become probabilities.

The logits are a weighted sum of each predictor's scores and the log of each class's share of the
rows. Sites sum the log-loss of a grid of weights. The weights taken are the posterior mean, because
the best point of the grid would be decided by a few rows or by the noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import softmax

from dksvd.aggregation.contribution import Contribution, Kind, Sum
from dksvd.base.records import Tagged
from dksvd.data.table import value_key
from dksvd.engine.job import Job
from dksvd.engine.rows import Rows
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import Census, State
from dksvd.models.predictor import NEVER, Ensemble, Predictor

_MAX_LOSS = 8.0  # that one row counts for
_MIN_NOISE = 0.25  # in units of that loss
_TEMPERING = 0.7  # noise of σ in the summed loss flattens the likelihood by this times σ
_BLOCK_VALUES = 2**20


class Calibration(Tagged):
    weights: tuple[float, ...]  # of each predictor in the state
    prior_weight: float = 0.0  # of the log of each class's share


@dataclass(frozen=True)
class Grid:
    """The calibrations that a method thinks possible."""

    weights: np.ndarray  # (candidates, predictors + 1); the last is the prior weight
    log_prior: np.ndarray  # (candidates,), up to a constant


def temperatures(state: State) -> Grid:
    """For one predictor whose scores are logits up to a factor."""
    octaves = np.arange(-3, 6.5, 0.5)
    return Grid(np.column_stack([2**octaves, 0 * octaves]), -(octaves**2) / 8)


def calibration_stage(grid: Callable[[State], Grid] = temperatures) -> Stage:
    def skip(state: State) -> State:
        skipped = state.noting("A site left during calibration, which was skipped.")
        return _calibrated(skipped, grid(state), 0)

    return Stage("calibration", partial(_calibrate, grid), budget=0.03, skip=skip)


def _calibrate(make_grid: Callable[[State], Grid], site: Site, state: State) -> Summing[State]:
    grid, validated = make_grid(state), state[Census].validation_share > 0
    if not validated and not site.job.epsilon:
        return _calibrated(state, grid, 0)
    # A private model scores its own rows much as it does new ones, and needs all of them.
    rows = site.rows(state, "validation" if validated else "train")
    losses = yield from sum_log_losses(rows, state.all(Predictor), grid.weights, state[Census])
    return _calibrated(state, grid, -losses.values / max(1, _TEMPERING * losses.noise))


def _calibrated(state: State, grid: Grid, log_likelihood: np.ndarray | float) -> State:
    *weights, prior_weight = (softmax(grid.log_prior + log_likelihood) @ grid.weights).tolist()
    return state.having(Calibration(weights=weights, prior_weight=prior_weight))


def sum_log_losses(
    rows: Rows, predictors: list[Predictor], grid: np.ndarray, census: Census
) -> Summing[Sum]:
    """The federation's log-loss on these rows, under each line of weights as in Grid."""
    losses, grid = np.zeros(len(grid)), grid.astype(np.float32)
    never = np.where(census.learned, 0, NEVER).astype(np.float32)[:, None]
    for block in rows.blocks(max(16, _BLOCK_VALUES // len(grid) // len(never))):
        terms = np.empty((len(predictors) + 1, len(never), len(block)), np.float32)
        terms[-1] = census.log_shares[:, None]
        for term, predictor in zip(terms, predictors, strict=False):
            term[:] = predictor.scores(block.extracted(predictor.extractor)).T
        logits = np.tensordot(grid, terms, 1) + never  # (candidates, classes, rows)
        leads = logits - logits[:, block.labels, np.arange(len(block))][:, None]
        own = np.log(np.exp(np.clip(leads, -30, _MAX_LOSS)).sum(axis=1))
        losses += np.minimum(own, _MAX_LOSS).sum(axis=1, dtype=float)
    sensitivity = _MAX_LOSS * math.sqrt(len(grid))
    return (yield Contribution(Kind.VALIDATION, losses, sensitivity, _MAX_LOSS * _MIN_NOISE))


def make_ensemble(job: Job, state: State) -> Ensemble:
    """The state's predictors as they stand. Until they are calibrated, each has the weight one."""
    members, census = state.all(Predictor), state[Census]
    calibration = state.get(Calibration) or Calibration(weights=(1.0,) * len(members))
    bias = calibration.prior_weight * census.log_shares + _log_class_weights(job, state)
    bias = np.where(census.learned, bias, NEVER)
    return Ensemble(members=members, weights=calibration.weights, bias=bias)


def _log_class_weights(job: Job, state: State) -> np.ndarray:
    """Weighting a class by w is the same as adding log w to its calibrated logit."""
    if job.class_weight == "balanced":
        return -state[Census].log_shares
    weights = {value_key(name): weight for name, weight in job.class_weight.items()}
    return np.log([weights.get(value_key(name), 1.0) for name in state.encoding.classes or [""]])

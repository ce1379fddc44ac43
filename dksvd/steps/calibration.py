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
from dksvd.engine.stage import Stage, Summing, spending
from dksvd.engine.state import Census, State
from dksvd.models.predictor import NEVER, Ensemble, Predictor
from dksvd.steps.risks import fit_risks

_MAX_LOSS = 8.0  # that one row counts for
_MIN_NOISE = 0.25  # in units of that loss
_TEMPERING = 0.7  # noise of σ in the summed loss flattens the likelihood by this times σ
_BLOCK_VALUES = 2**20
_SURELY_IDLE = 0.5  # the posterior probability of no weight, past which a predictor is dropped
_RISKS_SHARE = 0.5  # of the step's privacy budget


class Calibration(Tagged):
    weights: tuple[float, ...]  # of each predictor in the state
    prior_weight: float = 0.0  # of the log of each class's share
    offsets: tuple[float, ...] = ()  # for each class


@dataclass(frozen=True)
class Grid:
    """The calibrations that a method thinks possible."""

    weights: np.ndarray  # (candidates, predictors + 1); the last is the prior weight
    log_prior: np.ndarray  # (candidates,), up to a constant
    drops_members: bool = False  # whether a predictor that likely adds nothing is left out


def temperatures(state: State) -> Grid:
    """For one predictor whose scores are logits up to a factor."""
    octaves = np.arange(-3, 6.5, 0.5)
    return Grid(np.column_stack([2**octaves, 0 * octaves]), -(octaves**2) / 8)


def calibration_stage(grid: Callable[[State], Grid] = temperatures) -> Stage:
    def skip(state: State) -> State:
        skipped = state.noting("A site left during calibration, which was skipped.")
        return _calibrated(skipped, grid(state), 0)

    return Stage("calibration", partial(_calibrate, grid), budget=0.07, skip=skip)


def _calibrate(make_grid: Callable[[State], Grid], site: Site, state: State) -> Summing[State]:
    grid, validated = make_grid(state), state[Census].validation_share > 0
    if not validated and not site.job.epsilon:
        return _calibrated(state, grid, 0)
    # A private model scores its own rows much as it does new ones, and needs all of them.
    rows = site.rows(state, "validation" if validated else "train")
    with_risks = bool(site.job.epsilon) and state[Census].learned.sum() == 2
    share, log_likelihood = 1.0, np.zeros(1)
    if len(grid.weights) > 1:
        share = _RISKS_SHARE * with_risks
        summing = sum_log_losses(rows, state.all(Predictor), grid.weights, state[Census])
        losses = yield from spending(1 - share, summing)
        log_likelihood = -losses.values / max(1, _TEMPERING * losses.noise)
    state = _calibrated(state, grid, log_likelihood)
    return (yield from spending(share, _rescale_risks(rows, state))) if with_risks else state


def _rescale_risks(rows: Rows, state: State) -> Summing[State]:
    census, calibration = state[Census], state[Calibration]
    first, second = np.flatnonzero(census.learned)
    rows = rows.take(np.flatnonzero(census.learned[rows.labels]))
    ensemble, prevalence = _ensemble(state), census.log_shares[second] - census.log_shares[first]
    logits = np.vstack([ensemble.bias, *(ensemble.logits(b.features()) for b in rows.blocks())])[1:]
    scores = logits[:, second] - logits[:, first] - prevalence
    intercept, slope = yield from fit_risks(scores, rows.labels == second, prevalence)
    return state.having(
        Calibration(
            weights=[slope * weight for weight in calibration.weights],
            prior_weight=slope * calibration.prior_weight + 1 - slope,
            offsets=(intercept * (np.arange(len(census.counts)) == second)).tolist(),
        )
    )


def _calibrated(state: State, grid: Grid, log_likelihood: np.ndarray | float) -> State:
    log_posterior = grid.log_prior + log_likelihood
    for idle in (grid.weights[:, :-1] == 0).T if grid.drops_members else ():
        if softmax(log_posterior) @ idle > _SURELY_IDLE:
            log_posterior = np.where(idle, log_posterior, -np.inf)
    *weights, prior_weight = (softmax(log_posterior) @ grid.weights).tolist()
    return state.having(Calibration(weights=weights, prior_weight=prior_weight))


def sum_log_losses(
    rows: Rows, predictors: list[Predictor], grid: np.ndarray, census: Census
) -> Summing[Sum]:
    """The federation's log-loss on these rows, up to a constant, for each line of a Grid."""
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
        # Only differences matter, and about the middle of its range a loss is half as large.
        losses += (np.minimum(own, _MAX_LOSS) - _MAX_LOSS / 2).sum(axis=1, dtype=float)
    sensitivity = _MAX_LOSS / 2 * math.sqrt(len(grid))
    return (yield Contribution(Kind.VALIDATION, losses, sensitivity, _MAX_LOSS * _MIN_NOISE))


def make_ensemble(job: Job, state: State) -> Ensemble:
    """The state's predictors as they stand. Until they are calibrated, each has the weight one."""
    return _ensemble(state, _log_class_weights(job, state))


def _ensemble(state: State, log_class_weights: np.ndarray | float = 0.0) -> Ensemble:
    members, census = state.all(Predictor), state[Census]
    calibration = state.get(Calibration) or Calibration(weights=(1.0,) * len(members))
    bias = calibration.prior_weight * census.log_shares + (calibration.offsets or 0.0)
    bias = np.where(census.learned, bias + log_class_weights, NEVER)
    weighted = [*zip(members, calibration.weights, strict=True)]
    kept, weights = zip(*([pair for pair in weighted if pair[1]] or weighted), strict=True)
    return Ensemble(members=kept, weights=weights, bias=bias)


def _log_class_weights(job: Job, state: State) -> np.ndarray:
    """Weighting a class by w is the same as adding log w to its calibrated logit."""
    if job.class_weight == "balanced":
        return -state[Census].log_shares
    weights = {value_key(name): weight for name, weight in job.class_weight.items()}
    return np.log([weights.get(value_key(name), 1.0) for name in state.encoding.classes or [""]])

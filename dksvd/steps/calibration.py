"""Turning scores into probabilities on the validation rows, and weighting the classes.

The logits are a weighted sum of the dictionary's scores, the ridge classifier's, and the log of
each class's share of the rows. Sites sum the log-loss of a grid of weights. The weights taken are
the posterior mean, not the best on the grid, which few rows or the noise would decide.
"""

import math
from functools import partial
from itertools import product

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.data.table import value_key
from dksvd.engine.job import Job
from dksvd.engine.site import Rows, Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.models.dictionary import NEVER, DictionaryClassifier

_OCTAVES = np.array([-4, -3, -2, -1, *np.arange(-0.5, 6.5, 0.5)])  # of the sharpness
_USUAL_SHARPNESS = 8.0
_BLENDS = np.array([0, 0.03, 0.08, 0.16, 0.3, 0.5, 0.8, 1.3, 2])
_WORST = 8.0  # the most loss that one row counts for


def calibrate(site: Site, state: State, prior: float) -> Summing[State]:
    assert state.classifier is not None and state.census is not None
    classifier, job = state.classifier, site.job
    counts = np.maximum(state.census.counts, 1)
    log_shares = np.log(counts / counts.max())
    uneven = log_shares[classifier.sizes > 0].min() < -0.4 and not job.epsilon
    octaves, blends = _OCTAVES, _BLENDS if classifier.ridge else np.zeros(1)
    if job.epsilon:  # each candidate costs budget
        octaves, blends = octaves[5:-2:2], blends[:7:2]
    priors = prior + np.array([-0.5, -0.25, 0, 0.25, 0.5]) if uneven else (prior,)
    grid = np.array(list(product(2**octaves, blends, priors)), np.float32)

    # Either score is about right alone, so the two should share one vote between them.
    votes = grid[:, 0] / _USUAL_SHARPNESS + grid[:, 1]
    doubt = (np.log2(votes / 0.7) ** 2 + ((grid[:, 2] - prior) / 0.25) ** 2) / 2
    if classifier.ridge:
        # With far more features than rows, atoms are mostly noise, and few rows are left to say so.
        doubt += grid[:, 0] * classifier.scaler.width / counts.sum() / 8
    if state.census.validation_share or job.epsilon:
        # A private model scores its own rows much as it does new ones, and needs all of them.
        rows = site.rows(state, "validation" if state.census.validation_share else "train")
        losses = _losses(rows, classifier, grid, log_shares) / _WORST
        total = yield Contribution(Kind.VALIDATION, losses, math.sqrt(len(grid)), min_noise=0.25)
        doubt = doubt + total.values * _WORST / max(1, 0.7 * total.noise * _WORST)
    else:
        # With no rows to ask, trust the dictionaries as far as there are rows for each feature.
        doubt += grid[:, 1] * 2 * min(8, counts.sum() / classifier.scaler.width)
    belief = np.exp(doubt.min() - doubt)
    sharpness, blend, share = (belief @ grid / belief.sum()).tolist()
    bias = share * log_shares + class_bias(job, state)
    if classifier.ridge:
        state = state.noting(
            f"The logits are {sharpness:.2g} × the dictionaries' scores + {blend:.2f} × the ridge "
            "classifier's."
        )
    return state.replace(classifier=classifier.replace(sharpness=sharpness, blend=blend, bias=bias))


def _losses(
    held: Rows, classifier: DictionaryClassifier, grid: np.ndarray, log_shares: np.ndarray
) -> np.ndarray:
    """The log-loss of these rows under each row of weights."""
    losses = np.zeros(len(grid))
    never = np.where(classifier.sizes > 0, 0, NEVER).astype(np.float32)[:, None]
    for rows in held.blocks(max(16, 2**20 // len(grid) // len(never))):
        scaled = rows.scaled(classifier.scaler)
        terms = np.zeros((3, len(never), len(rows)), np.float32)
        terms[0], terms[2] = classifier.scores(scaled).T, log_shares[:, None]
        if classifier.ridge:
            terms[1] = classifier.ridge.scores(scaled).T
        logits = np.tensordot(grid, terms, 1) + never  # (candidates, classes, rows)
        lead = logits - logits[:, rows.labels, np.arange(len(rows))][:, None]
        own = np.log(np.exp(np.clip(lead, -30, _WORST)).sum(axis=1))
        losses += np.minimum(own, _WORST).sum(axis=1, dtype=float)
    return losses


def class_bias(job: Job, state: State) -> np.ndarray:
    """Weighting a class by w is the same as adding log w to its calibrated logit."""
    assert state.census is not None
    if job.class_weight == "balanced":
        return -np.log(np.maximum(state.census.counts, 1))
    weights = {value_key(name): weight for name, weight in job.class_weight.items()}
    return np.log([weights.get(value_key(name), 1.0) for name in state.encoding.classes])


def _uncalibrated(job: Job, state: State) -> State:
    assert state.classifier is not None
    usual = state.classifier.replace(sharpness=_USUAL_SHARPNESS, bias=class_bias(job, state))
    return state.replace(classifier=usual).noting(
        "A site left during calibration, which was skipped."
    )


def calibration_stage(prior: float = 0.0) -> Stage:
    """prior is the expected weight of the class shares: zero if the scores already hold them."""
    return Stage("calibration", partial(calibrate, prior=prior), budget=0.03, skip=_uncalibrated)

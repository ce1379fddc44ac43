"""Cloud D-KSVD, equations 2 to 13 of the paper, with rows where the paper has columns."""

import math
from functools import partial

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind, Sum, clip_factors
from dksvd.base.errors import Refusal
from dksvd.base.limits import MAX_SHARED_ATOMS
from dksvd.base.records import Array, Record
from dksvd.engine.job import Job
from dksvd.engine.site import Rows, Site, batch_limit
from dksvd.engine.stage import Stage, Summing, shared_random
from dksvd.engine.state import State
from dksvd.methods.dictionary.block_update import Batch, near
from dksvd.methods.dictionary.class_dictionaries import (
    SCHEDULES,
    ksvd_stage,
    start_stage,
    sums_per_step,
)
from dksvd.sparse.dictionary import Dictionary, unit_rows
from dksvd.steps.calibration import calibration_stage


class Memory(Record):
    stacked: Array  # D̂ of eq. 4: (atoms, features + classes), of length one


def stages(job: Job, state: State) -> list[Stage]:
    repeats = 50 if job.iterations is None else job.iterations
    atoms = len(state.classifier.atoms) if state.classifier else 0
    if max(atoms, job.atoms or 0) > MAX_SHARED_ATOMS:
        raise Refusal(f"--method dksvd takes at most {MAX_SHARED_ATOMS:,} atoms: lower --atoms")
    step, sums = partial(iterate, repeats=repeats), sums_per_step(job, atoms)
    warmup = 10 if job.warmup is None else job.warmup
    return [
        start_stage(),
        ksvd_stage(job, state, warmup, budget=0.3, thinning=5 if job.schedule == "block" else 1),
        Stage("first classifier", first_classifier, budget=0.1),
        Stage("D-KSVD", step, repeats, sums=sums, skip=_shake),
        calibration_stage(),
    ]


def _batch(site: Site, state: State) -> tuple[Rows, float]:
    """All training rows, as in the paper, up to the most that a step should hold; and the rate."""
    assert state.census is not None and state.classifier is not None
    rate = min(1.0, batch_limit(state.classifier.atoms.shape[1]) / state.census.training.sum())
    rates = np.where(state.classifier.sizes > 0, rate, 0)
    return site.rows(state, "train").sample(rates, state.step), rate


def first_classifier(site: Site, state: State) -> Summing[State]:
    """Eq. 10 to 12: W = (XᵀX + βI)⁻¹XᵀH, from the federation's sums or the site's own."""
    assert state.classifier is not None
    job, classifier, (rows, _) = site.job, state.classifier, _batch(site, state)
    atoms, classes = len(classifier.atoms), len(classifier.sizes)
    codes = Dictionary(classifier.atoms).code(rows.scaled(classifier.scaler), classifier.sparsity)
    index, value = codes.index[:, 0], codes.value[:, 0].astype(float)
    if job.protected:
        value *= clip_factors(np.linalg.norm(value, axis=1), 1)[:, None]
    sums = np.zeros((atoms, atoms + classes))
    for place in range(index.shape[1]):
        np.add.at(sums, (index[:, place, None], index), value[:, place, None] * value)
    np.add.at(sums, (index, atoms + rows.labels[:, None]), value)

    total = Sum(sums, 0)
    if job.first_classifier == "federated":
        # Few rows share any one pair of atoms, so each cell gets more noise than atoms' values do.
        total = yield Contribution(Kind.REGRESSION, sums, sensitivity=math.sqrt(2), min_noise=0.25)
    gram, targets = total.values[:, :atoms], total.values[:, atoms:]
    # The noise has eigenvalues down to −σ√(2K), which the penalty must outweigh.
    penalty = job.beta + 2 * total.noise * math.sqrt(atoms)
    weights = np.linalg.solve((gram + gram.T) / 2 + penalty * np.eye(atoms), targets)
    stacked = unit_rows(np.hstack([classifier.atoms, math.sqrt(job.gamma) * weights]))
    return _unstack(job, state, stacked)


def iterate(site: Site, state: State, repeats: int) -> Summing[State]:
    """One K-SVD iteration on the stacked rows Ŷ = [Y, √γ·H] (eq. 4 to 6 and 13)."""
    assert state.classifier is not None and state.census is not None
    job, classifier, (rows, rate) = site.job, state.classifier, _batch(site, state)

    def stack() -> np.ndarray:
        labels = np.eye(len(classifier.sizes), dtype=np.float32)[rows.labels]
        # Scaled to length one, as the bounds assume; it changes neither the atoms nor W.
        both = np.hstack([rows.scaled(classifier.scaler), math.sqrt(job.gamma) * labels])
        return both / np.float32(math.sqrt(1 + job.gamma))

    assert isinstance(state.memory, Memory)
    stacked_rows, dictionary = site.keep("stacked", rows, stack), Dictionary(state.memory.stacked)
    codes = dictionary.code(stacked_rows, classifier.sparsity)
    batch = Batch(rate * state.census.counts.sum(), repeats * rate)
    stacked, loss = yield from SCHEDULES[job.schedule](
        job, dictionary, stacked_rows, codes, batch, shared_random(job, state)
    )
    return _unstack(job, state, stacked).charting("D-KSVD residual", loss)


def _unstack(job: Job, state: State, stacked: np.ndarray) -> State:
    """Eq. 7 and 8: split D̂, and scale both parts so that the atoms have length one."""
    assert state.classifier is not None
    atoms, weights = np.hsplit(stacked, [state.classifier.scaler.width])
    lengths = np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), np.float32(1e-6))
    classifier = state.classifier.replace(
        atoms=atoms / lengths,
        weights=weights / (lengths * np.float32(math.sqrt(job.gamma))),
        absolute=job.decision == "absolute",
    )
    return state.replace(classifier=classifier, memory=Memory(stacked=stacked))


def _shake(job: Job, state: State) -> State:
    assert isinstance(state.memory, Memory)
    return _unstack(job, state, near(state.memory.stacked, 0.05, shared_random(job, state)))

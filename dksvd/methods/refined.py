"""Per-class dictionaries, trained against each other (after Mairal et al., the paper's ref. 8).

With E_c a unit row's squared residual under class c, the loss is the cross-entropy of
softmax(−8·log(E + 0.001)) with a margin on the true class. For fixed codes its gradient is a
weighted XᵀR.
"""

import math
from functools import partial

import numpy as np

from dksvd.classifier import ENERGY_FLOOR, NEVER, softmax
from dksvd.job import Job
from dksvd.methods import calibration
from dksvd.methods.block_update import USAGE_SHARE, Batch, count_usage
from dksvd.methods.class_dictionaries import START, ksvd_stage, shake
from dksvd.privacy.releases import Kind, Release, clip_factors, whole_run
from dksvd.records import Array, Record
from dksvd.sparse.dictionary import unit_rows
from dksvd.training.site import Site
from dksvd.training.stage import Stage, Summing
from dksvd.training.state import State

_SHARPNESS, _MARGIN, _ROWS, _RATE, _BOUND = 8.0, 2.0, 4096, 0.007, 1.0


class Memory(Record):
    """Adam's running means."""

    direction: Array
    size: Array


def stages(job: Job, state: State) -> list[Stage]:
    repeats = 100 if job.iterations is None else job.iterations
    return [
        START,
        ksvd_stage(job, state, 10 if job.warmup is None else job.warmup, rows=16384, budget=0.3),
        Stage("refining", partial(refine, repeats=repeats), repeats, sums=2, skip=shake),
        calibration.STAGE,
    ]


def refine(site: Site, state: State, repeats: int) -> Summing[State]:
    assert state.classifier is not None and state.census is not None
    job, classifier = site.job, state.classifier
    rate = min(1.0, _ROWS / state.census.training.sum())
    rows = site.rows(state, "train").sample(np.where(classifier.sizes > 0, rate, 0), state.step)
    batch = Batch(rate * state.census.counts.sum(), repeats * rate)
    embedded, atoms = rows.embedded(classifier.embedding), classifier.atoms
    codes = classifier.dictionary.code(embedded, classifier.sparsity)

    energy = codes.residual + np.float32(ENERGY_FLOOR)
    truth = rows.labels[:, None] == np.arange(len(classifier.sizes))
    logits = np.where(classifier.sizes > 0, -_SHARPNESS * np.log(energy), NEVER)
    miss = truth - softmax(logits - np.float32(_MARGIN) * truth)
    weight = np.where(np.abs(miss) > 0.005, miss / energy, 0)
    lengths = np.sqrt((weight**2 * (codes.value**2).sum(axis=2) * energy).sum(axis=1))
    weight *= clip_factors(lengths, _BOUND)[:, None]

    wrong = logits.argmax(axis=1) != rows.labels
    usage = yield from count_usage(job, codes, weight != 0, wrong, len(atoms), batch)
    pull = classifier.dictionary.pull(embedded, codes, weight)
    blur = _BOUND / math.sqrt(atoms.shape[1]) * whole_run(batch.passes)
    total = yield Release(
        Kind.ATOMS, pull[usage.supported], _BOUND, blur, 1 - USAGE_SHARE, batch.most
    )
    gradient = np.zeros_like(atoms)
    gradient[usage.supported] = total.values

    before = state.memory or Memory(direction=np.zeros_like(atoms), size=np.zeros_like(atoms))
    memory = Memory(
        direction=0.9 * before.direction + 0.1 * gradient,
        size=0.99 * before.size + 0.01 * gradient**2,
    )
    done = state.iteration + 1
    step = _RATE * (1 - state.iteration / repeats) * math.sqrt(1 - 0.99**done) / (1 - 0.9**done)
    atoms = unit_rows(atoms + step * memory.direction / (np.sqrt(memory.size) + 1e-8))
    state = state.but(classifier=classifier.but(atoms=atoms), memory=memory)
    return state.charting("training error", usage.loss)

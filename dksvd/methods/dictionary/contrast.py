"""Training the classes' dictionaries against each other (after Mairal et al., the paper's ref. 8).

With E_c a unit row's squared residual under class c, the loss is the cross-entropy of
softmax(−sharpness·log(E + 0.001)) with a margin on the true class. For fixed codes its gradient
is a weighted XᵀR for the atoms, and a weighted RᵀR for the metric that rows are seen in.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import model_validator

from dksvd.aggregation.contribution import Contribution, Kind, clip_factors, whole_run
from dksvd.base.records import Array, Record
from dksvd.engine.job import Job
from dksvd.engine.site import Part, Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.methods.dictionary.block_update import USAGE_SHARE, Batch, count_usage
from dksvd.methods.dictionary.class_dictionaries import class_rates, shake
from dksvd.methods.dictionary.outliers import MAX_LOGIT_GAP, drops_outliers, within_logit_gap
from dksvd.models.dictionary import ENERGY_FLOOR, NEVER, DictionaryClassifier, softmax
from dksvd.models.scaler import Scaler
from dksvd.sparse.dictionary import Codes, Dictionary, unit_rows

_MARGIN = 2.0
_MIN_MISS = 0.02  # a class whose probability is closer than this to right gets no pull
_MOMENTUM, _SIZE_MOMENTUM = 0.8, 0.9
# The metric has far fewer weights of single features than of mixtures, so they can move further.
_SINGLE_RATE, _MIXED_RATE = 0.6, 0.12


class Momentum(Record):
    """Adam's running means, with one size for each vector, so that no axis is favoured."""

    direction: Array
    size: Array


class Memory(Record):
    plain: Scaler  # without the metric, so that sites need not embed their rows at each step
    atoms: Momentum | None = None
    metric: Momentum | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_early_stopping(cls, fields: Any) -> Any:
        """Checkpoints of release 0.1.0 also hold the state of its early stopping."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if name not in ("best", "stopped")}


@dataclass(frozen=True)
class Course:
    """A run of steps whose rate falls to zero."""

    steps: int
    rows: float  # in each step, over all sites
    rate: float
    sharpness: float
    all_steps: int  # with those of the run's other courses, which sizes the noise
    part: Part = "train"
    learns_metric: bool = False
    max_logit_gap: float = MAX_LOGIT_GAP


def refine(site: Site, state: State, course: Course) -> Summing[State]:
    assert state.classifier is not None and state.census is not None
    classifier, atoms = state.classifier, state.classifier.atoms
    memory = state.memory or Memory(plain=classifier.scaler)
    rates = class_rates(state, classifier.sizes, course.rows)
    batch = Batch(rates @ state.census.counts, course.all_steps * rates.max())
    rows = site.rows(state, course.part).sample(rates, state.step)
    scaled = classifier.scaler.measured(rows.scaled(memory.plain))
    codes = classifier.dictionary.code(scaled, classifier.sparsity)

    weight, wrong = _weigh(site.job, codes, rows.labels, rates, course)
    usage = yield from count_usage(site.job, codes, weight != 0, wrong, len(atoms), batch)
    values = classifier.dictionary.gradient(scaled, codes, weight)[usage.supported]
    with_metric = course.learns_metric and usage.supported.any()
    if with_metric:
        values = np.vstack([values, _metric_pull(scaled, classifier.dictionary, codes, weight)])
    # A hard row pulls for much of the run, and the wider the rows, the better an average of the
    # sums sets it apart from the rest. So the gain falls from 8 at 64 features to 4 at 256.
    root = math.sqrt(atoms.shape[1])
    gain = min(8.0, max(4.0, 64 / root))
    bound, blur = math.sqrt(1 + with_metric), whole_run(batch.passes, gain) / root
    total = yield Contribution(Kind.ATOMS, values, bound, blur, 1 - USAGE_SHARE, batch.most)

    summed, pull = int(usage.supported.sum()), np.zeros_like(atoms)
    pull[usage.supported] = total.values[:summed]
    rate = course.rate * (1 - state.iteration / course.steps)
    move, momentum = _adam(memory.atoms, pull, rate)
    move += atoms
    classifier, memory = classifier.replace(atoms=unit_rows(move)), memory.replace(atoms=momentum)
    if with_metric:
        classifier, momentum = _stretch(classifier, memory.metric, total.values[summed:], rate)
        memory = memory.replace(metric=momentum)
    return state.replace(classifier=classifier, memory=memory).charting(
        "training error", usage.loss
    )


def _weigh(
    job: Job, codes: Codes, labels: np.ndarray, rates: np.ndarray, course: Course
) -> tuple[np.ndarray, np.ndarray]:
    """The weight of each residual, so that no row pulls by more than one; and the wrong rows."""
    energy = codes.residual + np.float32(ENERGY_FLOOR)
    truth = labels[:, None] == np.arange(len(rates))
    # Rare classes are sampled more often. Adding that to the logits keeps it out of the scores.
    favour = np.log(rates, out=np.full(len(rates), NEVER), where=rates > 0).astype(np.float32)
    logits = favour - np.float32(course.sharpness) * np.log(energy)
    miss = truth - softmax(logits - np.float32(_MARGIN) * truth)
    weight = np.where(np.abs(miss) > _MIN_MISS, miss / energy, 0)
    if drops_outliers(job):
        weight[~within_logit_gap(logits, labels, course.max_logit_gap)] = 0
    squares = np.einsum("rcs,rcs->rc", codes.value, codes.value)
    weight *= clip_factors(np.sqrt((weight**2 * squares * energy).sum(axis=1)), 1)[:, None]
    return weight, logits.argmax(axis=1) != labels


def _metric_pull(
    rows: np.ndarray, dictionary: Dictionary, codes: Codes, weight: np.ndarray
) -> np.ndarray:
    """The weighted −RᵀR, which grows along whatever sets a row further from the wrong classes."""
    row, group = (pairs := np.argwhere(weight)).T
    residuals, own = dictionary.residuals(rows, codes, pairs), weight[row, group]
    lengths = np.bincount(row, np.abs(own) * np.einsum("ij,ij->i", residuals, residuals))
    own = (own * clip_factors(lengths, 1)[row]).astype(np.float32)
    return -(residuals * own[:, None]).T @ residuals


def _adam(before: Momentum | None, pull: np.ndarray, rate: float) -> tuple[np.ndarray, Momentum]:
    """How far to move each vector: by about rate, or less if it is pulled by under one row."""
    direction, size = pull * np.float32(1 - _MOMENTUM), np.einsum("ij,ij->i", pull, pull)
    if before:
        direction += before.direction * np.float32(_MOMENTUM)
        size = np.where(before.size > 0, size + _SIZE_MOMENTUM * (before.size - size), size)
    move = direction * (rate / (np.sqrt(size) + 1))[:, None]
    return move, Momentum(direction=direction, size=size)


def _stretch(
    classifier: DictionaryClassifier, before: Momentum | None, pull: np.ndarray, rate: float
) -> tuple[DictionaryClassifier, Momentum]:
    """Change the metric, and carry the atoms along with the rows."""
    metric, features = classifier.scaler.metric, len(classifier.scaler.gain)
    identity = np.eye(features, dtype=np.float32)
    pull = (pull[:features, :features] + pull.T[:features, :features]).astype(np.float32) / 2
    pull -= identity * np.trace(pull) / features
    parts = np.stack([pull * identity, pull * (1 - identity)]).reshape(2, -1)
    move, momentum = _adam(before, parts, rate * math.sqrt(features))
    single, mixed = move.reshape(2, features, features)
    change = identity + np.clip(_SINGLE_RATE * single, -0.3, 0.3) + _MIXED_RATE * mixed
    metric = identity if metric is None else metric
    change *= math.sqrt(features) / np.linalg.norm(metric @ change)
    atoms = classifier.scaler.replace(metric=change).measured(classifier.atoms)
    scaler = classifier.scaler.replace(metric=metric @ change)
    return classifier.replace(atoms=atoms, scaler=scaler), momentum


def contrast_stage(name: str, course: Course, budget: float = 1.0) -> Stage:
    return Stage(name, partial(refine, course=course), course.steps, budget, sums=2, skip=shake)

"""Training the classes' dictionaries against each other (after Mairal et al., the paper's ref. 8).

With E_c a unit row's squared residual under class c, and β the inverse temperature, the loss is the
cross-entropy of softmax(−β·log(E + 0.001)) with a margin on the true class. For fixed codes its
gradient is a weighted XᵀR for the atoms, and a weighted RᵀR for the metric that rows are seen in.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import softmax

from dksvd.aggregation.contribution import Contribution, Kind, clip_factors, repetition_factor
from dksvd.aggregation.layout import Layout
from dksvd.base.records import Array, Record, Tagged
from dksvd.engine.site import Part, Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import Census, State
from dksvd.methods.dictionary.block_update import USAGE_SHARE, Batch, count_usage
from dksvd.methods.dictionary.class_dictionaries import class_rates, skip_update
from dksvd.methods.dictionary.contenders import code_contenders
from dksvd.methods.dictionary.layouts import atom_layout
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.methods.dictionary.outliers import screened_rows, within_logit_gap
from dksvd.models.dictionary import RESIDUAL_FLOOR, DictionaryClassifier
from dksvd.models.predictor import NEVER
from dksvd.models.scaler import Scaler
from dksvd.sparse.dictionary import Codes, unit_rows
from dksvd.sparse.threads import map_blocks

_MARGIN = np.float32(2)  # in logits, so that rows near a boundary keep pushing it away
_MIN_ERROR = 0.02  # a class whose probability is closer than this to right gets no gradient
_ADAM_SQUARE_DECAY = 0.9  # a shorter memory than usual, for short runs
# The metric has far fewer entries on its diagonal than off it, so those can move further.
_DIAGONAL_RATE, _OFF_DIAGONAL_RATE, _MAX_DIAGONAL_CHANGE = 0.6, 0.12, 0.3
_METRIC_BLOCK_ROWS = 1024  # whose residuals stay in a core's cache
# A hard row has a gradient for much of the run, and the wider the rows, the better an average of
# the sums sets it apart from the rest. So averaging may gain 8 at 64 features, and 4 from 256 on.
_AVERAGING_GAINS, _GAIN_TIMES_ROOT_OF_FEATURES = (4.0, 8.0), 64
# Where each batch holds all the rows, the few hard ones recur step after step, with no others to
# hide among. Without this much more noise, the audit now and then finds the residual of one.
_FULL_BATCH_NOISE = 0.75


class Adam(Record):
    """Adam's running means, with one second moment for each vector, so that no axis is favoured."""

    mean: Array
    mean_square: Array


class Optimiser(Tagged):
    plain_scaler: Scaler  # without the metric, so that sites need not scale their rows at each step
    atoms: Adam | None = None
    metric: Adam | None = None


@dataclass(frozen=True)
class Schedule:
    """A run of steps whose learning rate falls to zero."""

    steps: int
    batch_rows: float  # in the whole federation
    learning_rate: float
    momentum: float
    inverse_temperature: float
    all_steps: int  # with those of the run's other schedules, which sizes the noise
    max_logit_gap: float = np.inf  # a row whose class trails by more is an outlier
    part: Part = "train"
    learns_metric: bool = False


def refining_stage(job: DictionaryMethod, name: str, schedule: Schedule, budget: float) -> Stage:
    step, skip = partial(refine, job, schedule), partial(skip_update, job)
    return Stage(name, step, schedule.steps, budget, sums=2, skip=skip)


def refine(job: DictionaryMethod, schedule: Schedule, site: Site, state: State) -> Summing[State]:
    classifier = state[DictionaryClassifier]
    atoms, scaler, dictionary = classifier.atoms, classifier.extractor, classifier.dictionary
    optimiser = state.get(Optimiser) or Optimiser(plain_scaler=scaler)
    rates = class_rates(state, classifier.sizes, schedule.batch_rows)
    rows = screened_rows(site, state, schedule.part).sample(rates, state.step)
    scaled = scaler.apply_metric(rows.extracted(optimiser.plain_scaler))
    classes, codes = code_contenders(classifier, scaled, rows.labels, classifier.sparsity)
    batch = Batch(
        dictionary,
        scaled,
        codes,
        atom_layout("refining", scaler, dictionary, classifier.sparsity),
        expected_rows=rates @ state[Census].counts,
        passes=schedule.all_steps * rates.max(),
    )

    weight, wrong = _weigh(job, codes, classes, rows.labels, rates, schedule)
    usage = yield from count_usage(job, batch, weight, wrong)
    updated = np.flatnonzero(usage.supported)
    values = dictionary.gradient(scaled, batch.codes, weight)[updated]
    layouts = [replace(batch.layout, lines=lambda summed: summed[: len(updated)], updated=updated)]
    if with_metric := schedule.learns_metric and len(updated) > 0:
        values = np.vstack([values, _metric_gradient(batch, weight)])
        layouts.append(Layout(scaler, lambda summed: summed[len(updated) :], centered=True))
    root = math.sqrt(scaler.width)
    max_gain = float(np.clip(_GAIN_TIMES_ROOT_OF_FEATURES / root, *_AVERAGING_GAINS))
    growth = max(repetition_factor(batch.passes, max_gain), 1 + _FULL_BATCH_NOISE * rates.max())
    total = yield Contribution(
        Kind.ATOMS,
        values,
        sensitivity=math.sqrt(1 + with_metric),
        min_noise=growth / root,
        share=1 - USAGE_SHARE,
        max_rows=batch.max_rows,
        iterative=True,
        layouts=tuple(layouts),
    )

    gradient = np.zeros_like(atoms)
    gradient[updated] = total.values[: len(updated)]
    rate = schedule.learning_rate * (1 - state.iteration / schedule.steps)
    moved, adam = _adam(optimiser.atoms, gradient, rate, schedule.momentum)
    moved += atoms
    classifier, optimiser = (
        classifier.replace(atoms=unit_rows(moved)),
        optimiser.replace(atoms=adam),
    )
    if with_metric:
        gradient = total.values[len(updated) :]
        classifier, adam = _update_metric(
            classifier, optimiser.metric, gradient, rate, schedule.momentum
        )
        optimiser = optimiser.replace(metric=adam)
    return state.having(classifier, optimiser).charting("training error", usage.loss)


def _weigh(
    job: DictionaryMethod,
    codes: Codes,
    classes: np.ndarray,
    labels: np.ndarray,
    rates: np.ndarray,
    schedule: Schedule,
) -> tuple[np.ndarray, np.ndarray]:
    """Each residual's weight in the gradient, clipped to length one a row; and the wrong rows."""
    residual = codes.residual + RESIDUAL_FLOOR
    truth = labels[:, None] == classes
    # Rare classes are sampled more often. Adding that to the logits keeps it out of the scores.
    log_rates = np.log(rates, out=np.full(len(rates), NEVER), where=rates > 0).astype(np.float32)
    logits = log_rates[classes] - np.float32(schedule.inverse_temperature) * np.log(residual)
    error = truth - softmax(logits - _MARGIN * truth, axis=1)
    weight = np.where(np.abs(error) > _MIN_ERROR, error / residual, 0)
    if job.profile.drops_outliers:
        weight[~within_logit_gap(logits, truth, schedule.max_logit_gap)] = 0
    squares = np.einsum("rcs,rcs->rc", codes.value, codes.value)
    weight *= clip_factors(np.sqrt((weight**2 * squares * residual).sum(axis=1)), 1)[:, None]
    return weight, logits.argmax(axis=1) != truth.argmax(axis=1)


def _metric_gradient(batch: Batch, weight: np.ndarray) -> np.ndarray:
    """The weighted −RᵀR, which grows along whatever sets a row further from the wrong classes."""
    codes, width = batch.codes, batch.rows.shape[1]

    def work(part: slice) -> np.ndarray:
        row, group = (pairs := np.argwhere(weight[part])).T
        residuals = batch.dictionary.residuals(batch.rows[part], codes.take(part), pairs)
        own = weight[part][row, group]
        lengths = np.bincount(row, np.abs(own) * np.einsum("ij,ij->i", residuals, residuals))
        own = (own * clip_factors(lengths, 1)[row]).astype(np.float32)
        return (residuals * own[:, None]).T @ residuals

    parts = map_blocks(work, len(weight), _METRIC_BLOCK_ROWS)
    return -sum(parts, np.zeros((width, width), np.float32))


def _adam(
    before: Adam | None, gradient: np.ndarray, rate: float, momentum: float
) -> tuple[np.ndarray, Adam]:
    """How far to move each vector: by about rate, or less if its gradient is under one row's."""
    mean = gradient * np.float32(1 - momentum)
    square = np.einsum("ij,ij->i", gradient, gradient)
    if before:
        mean += before.mean * np.float32(momentum)
        decayed = square + _ADAM_SQUARE_DECAY * (before.mean_square - square)
        square = np.where(before.mean_square > 0, decayed, square)
    return mean * (rate / (np.sqrt(square) + 1))[:, None], Adam(mean=mean, mean_square=square)


def _update_metric(
    classifier: DictionaryClassifier,
    before: Adam | None,
    gradient: np.ndarray,
    rate: float,
    momentum: float,
) -> tuple[DictionaryClassifier, Adam]:
    """Change the metric, and carry the atoms along with the rows."""
    scaler, features = classifier.extractor, classifier.extractor.inputs
    identity = np.eye(features, dtype=np.float32)
    gradient = gradient[:features, :features].astype(np.float32)
    gradient = (gradient + gradient.T) / 2 - identity * np.trace(gradient) / features
    parts = np.stack([gradient * identity, gradient * (1 - identity)]).reshape(2, -1)
    move, adam = _adam(before, parts, rate * math.sqrt(features), momentum)
    diagonal, others = move.reshape(2, features, features)
    diagonal = np.clip(_DIAGONAL_RATE * diagonal, -_MAX_DIAGONAL_CHANGE, _MAX_DIAGONAL_CHANGE)
    change = identity + diagonal + _OFF_DIAGONAL_RATE * others
    metric = identity if scaler.metric is None else scaler.metric
    change *= math.sqrt(features) / np.linalg.norm(metric @ change)
    atoms = scaler.replace(metric=change).apply_metric(classifier.atoms)
    return classifier.replace(atoms=atoms, extractor=scaler.replace(metric=metric @ change)), adam

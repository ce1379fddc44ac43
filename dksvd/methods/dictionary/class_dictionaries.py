"""A dictionary for each class: the whole of cloud K-SVD, and the start of the other methods."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dksvd.aggregation.accounting import noise_multiplier
from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.base.errors import Refusal
from dksvd.base.limits import MAX_ATOMS, MAX_VALUES
from dksvd.engine.job import Job
from dksvd.engine.site import Site, batch_limit
from dksvd.engine.stage import Stage, Summing, shared_random
from dksvd.engine.state import State
from dksvd.methods.dictionary.block_update import USUAL_STRIDE, Batch, block_update, near
from dksvd.methods.dictionary.outliers import drops_outliers, fits_own_class
from dksvd.methods.dictionary.per_atom import per_atom_update
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.scaler import Scaler, likely_scaling, make_scaler
from dksvd.steps.census import least_class

SCHEDULES = {"block": block_update, "per-atom": per_atom_update}
_MIN_USERS = 48  # of the average atom, in a thinned warm-up
_ROWS_PER_ATOM = 8  # support: with fewer, atoms would come to resemble single rows


@dataclass(frozen=True)
class Shape:
    scaler: Scaler
    sizes: np.ndarray  # atoms for each class
    sparsity: int
    code_penalty: float = 0.0
    order_recursive: bool = False


def share_atoms(job: Job, state: State, each: int | np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Atoms for each class: --atoms split evenly, or else each, as far as its rows allow."""
    assert state.census is not None
    counts = state.census.counts
    learned = counts >= least_class(job, state.census.noise)
    classes = int(learned.sum())
    if job.atoms is not None and job.atoms < classes:
        raise Refusal(f"--atoms is {job.atoms}, but each of the {classes} classes needs one")
    even = np.minimum(each, MAX_ATOMS // classes)
    if job.epsilon:
        # An atom needs more rows the longer its noise is.
        assert state.moments is not None
        noise = noise_multiplier(job.epsilon, job.delta) * math.sqrt(len(state.moments.mean))
        even = np.clip(rows // (14 * noise), 1, even)
    if job.atoms:
        even = job.atoms // classes + (np.cumsum(learned) <= job.atoms % classes)
    if job.protected or job.atoms is None:
        even = np.minimum(even, np.maximum(1, rows // _ROWS_PER_ATOM))
    return np.where(learned, even, 0).astype(np.int64)


def chosen_scaler(job: Job, state: State) -> Scaler:
    assert state.moments is not None
    scaling = likely_scaling(state.moments) if job.scaling == "auto" else job.scaling
    return make_scaler(state.moments, scaling)


def usual_shape(job: Job, state: State) -> Shape:
    """The paper's 100 atoms a class and sparsity 10, or fewer for few features or rows."""
    assert state.census is not None
    scaler = chosen_scaler(job, state)
    sizes = share_atoms(job, state, 100, state.census.training)
    sparsity = job.sparsity or int(np.clip(min(scaler.width // 5, sizes.max() // 2), 1, 10))
    return Shape(scaler, sizes, sparsity)


def describe(job: Job, state: State, classifier: DictionaryClassifier) -> State:
    """Say what was chosen, and which classes could not be learned."""
    atoms, sizes = len(classifier.atoms), classifier.sizes
    cut = f" (the rows do not support {job.atoms:,})" if job.atoms and atoms < job.atoms else ""
    state = state.noting(
        f"Using {atoms:,} atoms{cut}, sparsity {classifier.sparsity} and scaling "
        f"'{classifier.scaler.scaling}'."
    )
    unlearned = [
        name for name, size in zip(state.encoding.classes, sizes, strict=False) if not size
    ]
    if unlearned:
        state = state.noting(
            f"Too few rows to learn from, so never predicted: class {', '.join(unlearned)}."
        )
    return state


def class_rates(state: State, sizes: np.ndarray, rows: float) -> np.ndarray:
    """Sampling rates that give about so many rows in all, shared among classes as the atoms are."""
    assert state.census is not None
    counts = np.maximum(state.census.training, 1)
    rates = np.ones(len(sizes)) if counts.sum() <= rows else rows * sizes / sizes.sum() / counts
    return np.where(sizes > 0, np.minimum(rates, 1), 0)


def means_batch(job: Job, width: int) -> float:
    """Rows enough for a mean. Under --epsilon, only more rows can outweigh the noise."""
    return batch_limit(width) / (1 if job.epsilon else 4)


def first_atoms(site: Site, state: State, shape: Shape) -> Summing[DictionaryClassifier]:
    """Each class's mean plus seeded noise. No row is ever made an atom."""
    assert state.census is not None
    sizes, width = shape.sizes, shape.scaler.width
    if sizes.sum() * width > MAX_VALUES:
        raise Refusal(f"atoms × features is over the limit of {MAX_VALUES:,}: lower --atoms")
    rates = class_rates(state, sizes, means_batch(site.job, width))
    rows = site.rows(state, "train").sample(rates, state.step)
    scaled, learned = rows.scaled(shape.scaler), np.flatnonzero(sizes)
    sums = np.stack([scaled[rows.labels == label].sum(axis=0, dtype=float) for label in learned])
    total = yield Contribution(
        Kind.CLASS_MEANS, sums, sensitivity=1, min_noise=1 / math.sqrt(width)
    )
    # Rows that lie all round the origin have a short mean, which says little about their atoms.
    expected = np.maximum(rates * state.census.training, 1)[learned, None]
    means = total.values / np.maximum(np.linalg.norm(total.values, axis=1)[:, None], expected / 2)
    means = np.repeat(means, sizes[learned], axis=0)
    return DictionaryClassifier(
        scaler=shape.scaler,
        atoms=near(means, 0.5, shared_random(site.job, state)),
        sizes=sizes,
        sparsity=shape.sparsity,
        code_penalty=shape.code_penalty,
        order_recursive=shape.order_recursive,
    )


def start_stage(shape: Callable[[Job, State], Shape] = usual_shape) -> Stage:
    def start(site: Site, state: State) -> Summing[State]:
        classifier = yield from first_atoms(site, state, shape(site.job, state))
        return describe(site.job, state.replace(classifier=classifier), classifier)

    return Stage("first atoms", start, budget=0.03)


def iterate(
    site: Site,
    state: State,
    repeats: int,
    rows: float,
    thinning: float,
    stride: float = USUAL_STRIDE,
    screened: int = 0,
) -> Summing[State]:
    """Code each row with its own class's atoms (eq. 13), then update them."""
    assert state.classifier is not None and state.census is not None
    classifier, job = state.classifier, site.job
    rates = class_rates(state, classifier.sizes, min(rows, batch_limit(classifier.atoms.shape[1])))
    batch = site.rows(state, "train").sample(rates, state.step)
    scaled, labels = batch.scaled(classifier.scaler), batch.labels
    sparsity = math.ceil(classifier.sparsity / thinning)
    if drops_outliers(job) and state.iteration >= repeats - screened:
        kept = fits_own_class(classifier, scaled, labels, sparsity)
        scaled, labels = scaled[kept], labels[kept]
    codes = classifier.dictionary.code_own(scaled, labels, sparsity)
    size = Batch(rates @ state.census.counts, repeats * rates.max(), stride)
    atoms, loss = yield from SCHEDULES[job.schedule](
        job, classifier.dictionary, scaled, codes, size, shared_random(job, state)
    )
    return state.replace(classifier=classifier.replace(atoms=atoms)).charting(
        "K-SVD residual", loss
    )


def shake(job: Job, state: State) -> State:
    """In place of a skipped step: move the atoms, so that the next sum is not the same sum."""
    assert state.classifier is not None
    atoms = near(state.classifier.atoms, 0.05, shared_random(job, state))
    return state.replace(classifier=state.classifier.replace(atoms=atoms))


def sums_per_step(job: Job, atoms: int) -> int:
    return 1 + (atoms * job.power_steps if job.schedule == "per-atom" else 1)


def ksvd_stage(
    job: Job,
    state: State,
    repeats: int,
    rows: float = math.inf,
    budget: float = 1.0,
    thinning: float = 1,
    screened: int = 0,
) -> Stage:
    """Iterations of per-class K-SVD on state.classifier, each on about so many rows.

    thinning divides the sparsity. With few atoms a row, each atom comes to look like its class;
    with many, atoms become strokes that all classes share. But a thinly used atom can settle on one
    outlying row, so protection keeps enough of the sparsity for each atom to have many users.

    The last `screened` iterations leave outliers out, which takes a code under every class.
    """
    if job.protected and state.classifier and state.census:
        rows_an_atom = state.census.training.sum() / len(state.classifier.atoms)
        thinning = np.clip(rows_an_atom * state.classifier.sparsity / _MIN_USERS, 1, thinning)
    sums = sums_per_step(job, int(state.classifier.sizes.max()) if state.classifier else 0)
    step = partial(iterate, repeats=repeats, rows=rows, thinning=thinning, screened=screened)
    return Stage("K-SVD", step, repeats, budget, sums, lambda state: thinning, shake)

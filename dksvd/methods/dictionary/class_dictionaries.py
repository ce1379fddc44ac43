"""A dictionary for each class: the whole of cloud K-SVD, and the start of the other methods."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dksvd.aggregation.accounting import noise_multiplier
from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.aggregation.layout import Layout
from dksvd.base.errors import Refusal
from dksvd.base.limits import MAX_ATOMS, MAX_VALUES
from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, shared_random
from dksvd.engine.state import Census, State
from dksvd.methods.dictionary.block_update import STEP_SIZE, Batch, block_update, perturb
from dksvd.methods.dictionary.layouts import atom_layout
from dksvd.methods.dictionary.options import PAPER_ATOMS_PER_CLASS, PAPER_SPARSITY, DictionaryMethod
from dksvd.methods.dictionary.outliers import fits_own_class, screened_rows
from dksvd.methods.dictionary.per_atom import per_atom_update
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.scaler import Moments, Scaler, make_scaler

_USUAL_ROWS_PER_ATOM = 8  # with fewer, a dictionary learns its rows and not their class
_ROWS_PER_NOISE_LENGTH = 14  # under --epsilon, an atom needs more rows the longer its noise is
_FEATURES_PER_COEFFICIENT = 5  # with more coefficients, any class's atoms would fit any row
_START_DISTANCE = 0.5  # of the first atoms from their class's mean
# Only a row whose squared residual is so many times the last step's mean can be an outlier.
_SUSPECT_RESIDUAL = 1.25
_CURVE = "K-SVD residual"
_START_BUDGET, WARM_UP_BUDGET = 0.03, 0.3  # beside 1 for a method's main stage


@dataclass(frozen=True)
class Shape:
    scaler: Scaler
    sizes: np.ndarray  # the atoms of each class
    sparsity: int
    code_penalty: float = 0.0
    order_recursive: bool = False


def share_atoms(
    job: DictionaryMethod,
    state: State,
    wanted: int | np.ndarray,
    rows: np.ndarray,
    rows_per_noise: float = _ROWS_PER_NOISE_LENGTH,
) -> np.ndarray:
    """Atoms for each class: --atoms split evenly, or else those wanted, if its rows allow."""
    learned = state[Census].learned
    classes = int(learned.sum())
    if job.atoms is None:
        rows_per_atom = float(_USUAL_ROWS_PER_ATOM)
        if job.epsilon:
            noise = noise_multiplier(job.epsilon, job.delta) * math.sqrt(len(state[Moments].mean))
            rows_per_atom = max(rows_per_atom, rows_per_noise * noise)
        sizes = np.minimum(wanted, MAX_ATOMS // classes)
    elif job.atoms < classes:
        raise Refusal(f"--atoms is {job.atoms}, but each of the {classes} classes needs one")
    else:
        rows_per_atom = job.profile.min_rows_per_atom
        sizes = job.atoms // classes + (np.cumsum(learned) <= job.atoms % classes)
    if rows_per_atom:
        sizes = np.clip(rows // rows_per_atom, 1, np.maximum(sizes, 1))
    return np.where(learned, sizes, 0).astype(np.int64)


def paper_shape(job: DictionaryMethod, state: State) -> Shape:
    """The paper's atoms and sparsity, or fewer for few features or rows."""
    scaler = make_scaler(state[Moments], job.scaling)
    sizes = share_atoms(job, state, PAPER_ATOMS_PER_CLASS, state[Census].training)
    fitting = min(scaler.width // _FEATURES_PER_COEFFICIENT, sizes.max() // 2)
    return Shape(scaler, sizes, job.sparsity or int(np.clip(fitting, 1, PAPER_SPARSITY)))


def class_rates(state: State, sizes: np.ndarray, rows: float) -> np.ndarray:
    """Sampling rates that give about so many rows in all, shared among classes as the atoms are."""
    counts = np.maximum(state[Census].training, 1)
    rates = np.ones(len(sizes)) if counts.sum() <= rows else rows * sizes / sizes.sum() / counts
    return np.where(sizes > 0, np.minimum(rates, 1), 0)


def first_atoms(
    job: DictionaryMethod, make_shape: Callable[[State], Shape], site: Site, state: State
) -> Summing[State]:
    """Each class's mean plus seeded noise. No row is ever made an atom."""
    shape = make_shape(state)
    sizes, width = shape.sizes, shape.scaler.width
    if sizes.sum() * width > MAX_VALUES:
        raise Refusal(f"atoms × features is over the limit of {MAX_VALUES:,}: lower --atoms")
    rates = class_rates(state, sizes, job.profile.mean_batch_share * batch_limit(width))
    rows = site.rows(state, "train").sample(rates, state.step)
    scaled, learned = rows.extracted(shape.scaler), np.flatnonzero(sizes)
    sums = np.stack([scaled[rows.labels == label].sum(axis=0, dtype=float) for label in learned])
    layout = Layout(shape.scaler, series="class means")
    total = yield Contribution(Kind.CLASS_MEANS, sums, 1, 1 / math.sqrt(width), layouts=(layout,))
    # Rows that lie all round the origin have a short mean, which says little about their atoms.
    expected = np.maximum(rates * state[Census].training, 1)[learned, None]
    means = total.values / np.maximum(np.linalg.norm(total.values, axis=1)[:, None], expected / 2)
    means = np.repeat(means, sizes[learned], axis=0)
    classifier = DictionaryClassifier(
        extractor=shape.scaler,
        atoms=perturb(means, shared_random(job, state), _START_DISTANCE),
        sizes=sizes,
        sparsity=shape.sparsity,
        code_penalty=shape.code_penalty,
        order_recursive=shape.order_recursive,
    )
    cut = f" (the rows do not support {job.atoms:,})" if sizes.sum() < (job.atoms or 0) else ""
    state = state.having(classifier)
    return (state.noting if cut else state.detailing)(
        f"Using {sizes.sum():,} atoms{cut}, sparsity {shape.sparsity} and scaling "
        f"'{shape.scaler.scaling}'."
    )


def start_stage(job: DictionaryMethod, make_shape: Callable[[State], Shape]) -> Stage:
    return Stage("first atoms", partial(first_atoms, job, make_shape), budget=_START_BUDGET)


@dataclass(frozen=True)
class ClassKSVD:
    """Iterations of K-SVD on each class's own rows."""

    job: DictionaryMethod
    repeats: int
    batch_rows: float = math.inf  # in the whole federation
    # This divides the sparsity. With few atoms a row, each atom comes to look like its class. With
    # many, atoms become strokes that all classes share.
    sparsity_divisor: float = 1
    step_size: float = STEP_SIZE
    screened: int = 0  # the last so many iterations leave outliers out, at some cost in time

    def step(self, site: Site, state: State) -> Summing[State]:
        """Code each row with its own class's atoms (eq. 13), then update them."""
        job, classifier = self.job, state[DictionaryClassifier]
        dictionary, scaler = classifier.dictionary, classifier.extractor
        rates = class_rates(
            state, classifier.sizes, min(self.batch_rows, batch_limit(scaler.width))
        )
        rows = screened_rows(site, state, "train").sample(rates, state.step)
        scaled, labels = rows.extracted(scaler), rows.labels
        sparsity = math.ceil(classifier.sparsity / self.sparsity_divisor)
        codes = dictionary.code_own(scaled, labels, sparsity)
        if job.profile.drops_outliers and state.iteration >= self.repeats - self.screened:
            # Asking the other classes about every row would take most of the step's time.
            kept = codes.residual[:, 0] < _SUSPECT_RESIDUAL * state.curves.get(_CURVE, (0,))[-1]
            kept[~kept] = fits_own_class(classifier, scaled[~kept], labels[~kept], sparsity)
            scaled, codes = scaled[kept], codes.take(kept)
        batch = Batch(
            dictionary,
            scaled,
            codes,
            atom_layout("K-SVD", scaler, dictionary, sparsity),
            expected_rows=rates @ state[Census].counts,
            passes=self.repeats * rates.max(),
        )
        atoms, loss = yield from update_atoms(job, state, batch, self.step_size)
        return state.having(classifier.replace(atoms=atoms)).charting(_CURVE, loss)

    def stage(self, state: State, budget: float = 1.0) -> Stage:
        classifier = state.get(DictionaryClassifier)
        sums = sums_per_step(self.job, int(classifier.sizes.max()) if classifier else 0)
        return Stage("K-SVD", self.step, self.repeats, budget, sums, partial(skip_update, self.job))


def safe_divisor(job: DictionaryMethod, state: State, wanted: float) -> float:
    """A divisor of the sparsity that leaves the average atom enough users."""
    classifier = state.get(DictionaryClassifier)
    if not classifier or not job.profile.min_users_per_atom:
        return wanted
    users = state[Census].training.sum() * classifier.sparsity / len(classifier.atoms)
    return float(np.clip(users / job.profile.min_users_per_atom, 1, wanted))


def update_atoms(
    job: DictionaryMethod, state: State, batch: Batch, step_size: float = STEP_SIZE
) -> Summing[tuple[np.ndarray, float]]:
    if job.schedule == "per-atom":
        return per_atom_update(job, batch, shared_random(job, state))
    return block_update(job, batch, shared_random(job, state), step_size)


def sums_per_step(job: DictionaryMethod, atoms: int) -> int:
    return 1 + (atoms * job.power_steps if job.schedule == "per-atom" else 1)


def skip_update(job: DictionaryMethod, state: State) -> State:
    """In place of a skipped step, move the atoms, so that the next sum is not the same sum."""
    classifier = state[DictionaryClassifier]
    return state.having(
        classifier.replace(atoms=perturb(classifier.atoms, shared_random(job, state)))
    )

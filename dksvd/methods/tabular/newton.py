"""Fitting logistic regression from noisy sums, by a damped Newton method.

Each step sums one Hessian and then several gradients, which it follows with Nesterov's momentum.
The Hessian only sets the direction, so its noise slows the fit without moving the optimum. Where
that noise is large, or the Hessian too big to sum, this is gradient descent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind, Sum, clip_factors, repetition_factor
from dksvd.aggregation.layout import Layout
from dksvd.base.records import Array, Tagged
from dksvd.engine.site import Part, Site
from dksvd.engine.stage import Summing, spending
from dksvd.engine.state import Census, State
from dksvd.methods.tabular.design import Design, Role
from dksvd.methods.tabular.outputs import MAX_CURVATURE, Outputs
from dksvd.models.linear import LinearClassifier
from dksvd.sparse.threads import map_blocks

MAX_HESSIAN_WIDTH = 1024
MAX_BATCH_VALUES = 2**26  # features of the rows in one step, in the whole federation
_MAX_HESSIAN_VALUES = 2**20  # past it, the classes share one Hessian
_HESSIAN_SHARE = 0.1  # of a step's privacy budget
_GUESSED_RANK = 16  # without a Hessian, rows are first taken to vary along so many axes
_MAX_OVERSHOOT = 0.5  # of the last move; past it, the moves are halved
# A group's penalty is drawn towards that of its role, as if by so many well-measured weights.
_PRIOR_WEIGHTS = 1.0
# Where the classes are nearly apart, the Hessian is almost flat and Newton's move can be wild. So
# no move changes a usual row's score by more than so many logits, plus a share of the weights.
_MAX_MOVE, _MAX_RELATIVE_MOVE = 12.0, 0.25
_BLOCK_ROWS = 4096


class Fit(Tagged):
    """Logistic regression under way."""

    design: Design
    penalties: Array  # each feature's weight has a normal prior, with this precision
    first_penalties: Array
    damping: float = 1.0


@dataclass(frozen=True)
class Schedule:
    steps: int
    gradients: int  # in each step
    clip: float  # the longest gradient of a row, in lengths of a usual row
    sums_hessian: bool = True
    adapts: bool = True  # whether the penalties are estimated
    max_logit_noise: float = math.inf  # that all the gradients' noise may add to a row's score
    max_momentum: float = 0.9
    averaged: float = 0.5  # the share of a step's iterates whose mean is its result
    usual_curvature: float = 0.0  # of a row's loss. If it is set, the noise raises the penalties.
    screens: bool = True  # whether outliers are left out, under the default protection


@dataclass(frozen=True)
class Curvature:
    """Hessians as eigenvalues (1 or outputs, features) and eigenvectors."""

    values: np.ndarray
    vectors: np.ndarray
    noise: float  # the most that the noise adds to an eigenvalue

    def matrices(self, shift: float) -> np.ndarray:
        """With the eigenvalues moved by so much, but not below zero."""
        values = np.maximum(self.values + shift, 0)
        return (self.vectors * values[:, None]) @ self.vectors.transpose(0, 2, 1)


class Batch:
    """A site's rows of one step, and the sums that it makes of them."""

    def __init__(self, schedule: Schedule, part: Part, site: Site, state: State) -> None:
        census, self.design = state[Census], state[Fit].design
        self.outputs, self.schedule = Outputs(census), schedule
        self.screens = schedule.screens and site.job.safeguards.level == "default"
        width = self.design.extractor.width
        rate = min(1.0, MAX_BATCH_VALUES / width / census.counts.sum())
        rows = site.rows(state, part).sample(rate, state.step)
        self.expected_rows = rate * census.learning.sum()
        self.features, self.labels = rows.extracted(self.design.extractor), rows.labels
        self.lengths = np.sqrt(np.einsum("ij,ij->i", self.features, self.features))
        self.limit = schedule.clip * self.design.length
        # As in the other methods, the noise in each line of a sum is as long as a row.
        passes = rate * schedule.steps * schedule.gradients
        self.min_noise = repetition_factor(passes) * self.design.length / math.sqrt(width)

    def derivatives(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        single = weights.astype(np.float32)
        parts = map_blocks(lambda at: self.features[at] @ single, len(self.labels), _BLOCK_ROWS)
        scores = np.vstack([single[:0], *parts]) + self.outputs.prior.astype(np.float32)
        first, second = self.outputs.derivatives(scores, self.labels)
        if self.screens:
            outliers = self.outputs.outliers(scores, self.labels)
            first[outliers] = second[outliers] = 0
        return first, second

    def gradient(self, weights: np.ndarray) -> Summing[Sum]:
        """(outputs, features)."""
        errors = self.derivatives(weights)[0]
        errors *= clip_factors(np.linalg.norm(errors, axis=1) * self.lengths, self.limit)[:, None]
        own = self._summed(lambda at: errors[at].T @ self.features[at], weights.T.shape)
        layouts = (Layout(self.design.extractor, series="logistic"),)
        return (
            yield Contribution(Kind.GRADIENTS, own, self.limit, self.min_noise, layouts=layouts)
        )

    def curvature(self, weights: np.ndarray, shared: bool) -> Summing[Curvature]:
        width, second = len(weights), self.derivatives(weights)[1]
        # A row's curvatures add up to less than one, so their mean falls with the classes.
        largest = min(MAX_CURVATURE, 1 / len(self.outputs)) if shared else MAX_CURVATURE
        second = second.mean(axis=1, keepdims=True) if shared else second
        limit = largest * max(self.limit, self.design.length) ** 2
        second *= clip_factors(np.linalg.norm(second, axis=1) * self.lengths**2, limit)[:, None]
        upper = np.triu_indices(width)

        def square(roots: np.ndarray, at: slice) -> np.ndarray:
            weighted = self.features[at] * roots[at, None]
            return weighted.T @ weighted

        squares = (
            self._summed(partial(square, roots), (width, width)) for roots in np.sqrt(second).T
        )
        own = np.array([one[upper] for one in squares])

        def whole(triangles: np.ndarray) -> np.ndarray:
            squares = np.empty((len(triangles), width, width), triangles.dtype)
            squares[:, upper[0], upper[1]] = squares[:, upper[1], upper[0]] = triangles
            return squares

        # A line of the Hessian shows a row that is alone in having that feature.
        layouts = (Layout(self.design.extractor, lambda summed: np.vstack([*whole(summed)])),)
        total = yield Contribution(
            Kind.COVARIANCE,
            own,
            limit,
            largest * self.min_noise,
            max_rows=2 * self.expected_rows + 1000,
            layouts=layouts,
        )
        values, vectors = np.linalg.eigh(whole(total.values.astype(float)))
        return Curvature(values, vectors, 2 * total.noise * math.sqrt(width))

    def _summed(self, term: Callable[[slice], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        """Single precision is summed a block at a time, so that its rounding stays small."""
        return sum(map_blocks(term, len(self.labels), _BLOCK_ROWS), np.zeros(shape))


def newton_step(schedule: Schedule, part: Part, site: Site, state: State) -> Summing[State]:
    fit, model = state[Fit], state[LinearClassifier]
    batch = Batch(schedule, part, site, state)
    weights, outputs = model.weights[:, batch.outputs.classes], len(batch.outputs)
    curvature, share = None, 1.0
    if len(weights) <= MAX_HESSIAN_WIDTH and schedule.sums_hessian:
        shared = bool(site.job.epsilon) or outputs * len(weights) ** 2 > 2 * _MAX_HESSIAN_VALUES
        curvature = yield from spending(_HESSIAN_SHARE, batch.curvature(weights, shared))
        share -= _HESSIAN_SHARE
    weights, fit = yield from spending(share, _descend(batch, fit, curvature, weights))
    if curvature and schedule.adapts:
        fit = fit.replace(penalties=_estimate_penalties(fit, curvature, weights))
    return state.having(fit, model.replace(weights=batch.outputs.for_all_classes(weights)))


def _descend(
    batch: Batch, fit: Fit, curvature: Curvature | None, weights: np.ndarray
) -> Summing[tuple[np.ndarray, Fit]]:
    """The mean of the later iterates, which sheds much of the noise."""
    count, damping = batch.schedule.gradients, fit.damping
    ahead, move, momentum_age, iterates = weights, np.zeros_like(weights), 0, []
    for number in range(count):
        total = yield from spending(1 / count, batch.gradient(ahead))
        if not number:
            penalties = _noisy_penalties(batch, fit, total.noise)
            metric = _Metric(batch, penalties, curvature, total.noise)
        gradient = total.values.T + penalties[:, None] * ahead
        # A gradient that clearly points back along the last move shows that it went too far.
        if (back := np.vdot(gradient, move) - 2 * total.noise * np.linalg.norm(move)) > 0:
            momentum_age = 0
            if back > _MAX_OVERSHOOT * damping * metric.square(move):
                damping *= 2
        newton = metric.solve(gradient) / damping
        reach = _MAX_MOVE / batch.design.length + _MAX_RELATIVE_MOVE * np.linalg.norm(ahead, axis=0)
        moved = ahead - newton * clip_factors(np.linalg.norm(newton, axis=0) / reach, 1)
        move, weights = moved - weights, moved
        ahead = weights + min(batch.schedule.max_momentum, momentum_age / (momentum_age + 3)) * move
        momentum_age += 1
        iterates.append(weights)
    kept = iterates[-math.ceil(batch.schedule.averaged * count) :]
    return np.mean(kept, axis=0), fit.replace(damping=max(1, damping / 2))


def _noisy_penalties(batch: Batch, fit: Fit, noise: float) -> np.ndarray:
    """Noise adds to the variance that the rows give a gradient, so the prior counts for more."""
    schedule = batch.schedule
    if not schedule.usual_curvature:
        return fit.penalties
    variances = batch.expected_rows * schedule.usual_curvature * batch.design.squares
    return fit.penalties * (1 + noise**2 / (schedule.steps * schedule.gradients) / variances)


class _Metric:
    """The penalised Hessian, raised by as much as the noise may have lowered it."""

    def __init__(
        self, batch: Batch, penalties: np.ndarray, curvature: Curvature | None, noise: float
    ) -> None:
        schedule, length, outputs = batch.schedule, batch.design.length, len(batch.outputs)
        floor = noise * length * math.sqrt(schedule.steps * schedule.gradients)
        floor /= schedule.max_logit_noise
        if curvature is None:
            trace = batch.expected_rows * min(MAX_CURVATURE, 1 / outputs) * length**2
            self._diagonal = (penalties + max(floor, trace / _GUESSED_RANK))[:, None]
            return
        self._diagonal = None
        # The Hessians leave out how the classes pull on each other, which can double a move.
        self._matrices = curvature.matrices(0) * (1 if outputs == 1 else 2)
        self._matrices += np.diag(penalties + max(floor, curvature.noise / 2))
        self._inverses = np.linalg.inv(self._matrices)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        if self._diagonal is None:
            return _times(self._inverses, gradient)
        return gradient / self._diagonal

    def square(self, move: np.ndarray) -> float:
        image = _times(self._matrices, move) if self._diagonal is None else self._diagonal * move
        return float(np.vdot(move, image))


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each column of vectors times its own matrix, or times the only one."""
    if len(matrices) == 1:
        return matrices[0] @ vectors
    return (matrices @ vectors.T[:, :, None])[:, :, 0].T


def _estimate_penalties(fit: Fit, curvature: Curvature, weights: np.ndarray) -> np.ndarray:
    """MacKay's update towards the greatest evidence: degrees of freedom over squared weights.

    So a column that says nothing fades, and a curve bends only as far as the rows show.
    """
    hessians = curvature.matrices(-curvature.noise / 2) + np.diag(fit.penalties)
    variances = np.linalg.inv(hessians).diagonal(axis1=1, axis2=2).mean(axis=0)
    freedom = weights.shape[1] * (1 - fit.penalties * variances)
    squares, penalties = (weights**2).sum(axis=1), fit.first_penalties
    for members in fit.design.roles, fit.design.groups:
        own_freedom, own_squares = (np.bincount(members, of)[members] for of in (freedom, squares))
        penalties = (own_freedom + _PRIOR_WEIGHTS) / (own_squares + _PRIOR_WEIGHTS / penalties)
    return np.where(fit.design.roles == Role.CONSTANT, fit.first_penalties, penalties)

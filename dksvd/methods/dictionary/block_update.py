"""The block update: one power step of the paper for all atoms, in one message.

For atom k that step is (XᵀR)ₖ + ‖xₖ‖²·dₖ. Atoms that share rows would overshoot if each took it in
full at once, so each goes part of the way.
"""

import math
from dataclasses import dataclass

import numpy as np

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind, clip_factors, whole_run
from dksvd.engine.job import Job
from dksvd.engine.stage import Summing
from dksvd.sparse.dictionary import Codes, Dictionary, unit_rows

USUAL_STRIDE = 0.7
_ROW_BOUND = 0.5  # ‖x‖·‖r‖ is at most this for a unit row coded by orthogonal atoms
_ENERGY_SCALE = 0.25
USAGE_SHARE = 0.1
# A site that holds all but one of an atom's rows is left with that row's pull, alike at each step.
# This keeps the average of a run about 30° off it.
_AVERAGING_GAIN = math.sqrt(3)


@dataclass(frozen=True)
class Batch:
    """What all sites know of the rows in a step."""

    rows: float  # expected in the whole federation
    passes: float  # times that the stage sums each row
    stride: float = USUAL_STRIDE  # how much of its power step an atom takes

    @property
    def most(self) -> float:
        """Safe above the rows at any one site, whatever the sampling and the count's noise."""
        return 2 * self.rows + 4096


@dataclass(frozen=True)
class Usage:
    supported: np.ndarray  # whether enough rows use each atom for it to be summed
    loss: float  # mean over the federation's rows


def count_usage(
    job: Job, codes: Codes, active: np.ndarray, losses: np.ndarray, atoms: int, batch: Batch
) -> Summing[Usage]:
    """Sum how many rows use each atom, and the rows' losses, each within 0 to 1.

    active (rows, groups) marks the codes that will count in the sum that follows.
    """
    row, group = np.nonzero(active)
    used = codes.value[row, group] != 0
    most = codes.value.shape[2] * min(2, codes.value.shape[1])
    lengths = np.sqrt(np.bincount(row, used.sum(axis=1), len(active)))
    weights = used * clip_factors(lengths, math.sqrt(most))[row, None]
    counts = np.bincount(codes.index[row, group].ravel(), weights.ravel(), atoms)
    values = np.append(counts, [len(losses), np.clip(losses, 0, 1).sum(dtype=float)])
    bound, blur = math.sqrt(most + 2), whole_run(batch.passes)
    total = yield Contribution(Kind.USAGE, values, bound, blur, USAGE_SHARE, batch.most)
    least = MIN_SUPPORT + min(total.noise, 2) if job.protected else 0.01
    return Usage(total.values[:-2] >= least, max(0, total.values[-1]) / max(1, total.values[-2]))


def block_update(
    job: Job,
    dictionary: Dictionary,
    rows: np.ndarray,
    codes: Codes,
    batch: Batch,
    random: np.random.Generator,
) -> Summing[tuple[np.ndarray, float]]:
    """The next atoms, and the mean squared residual under the present ones."""
    atoms, weight = dictionary.atoms, np.ones_like(codes.residual)
    usage = yield from count_usage(job, codes, weight > 0, codes.residual[:, 0], len(atoms), batch)
    squares = codes.value**2
    if job.protected:
        # The margin covers the rounding in the kernel's residual.
        pulls = squares.sum(axis=2) * (codes.residual + 1e-3)
        energies = _ENERGY_SCALE**2 * (squares**2).sum(axis=2)
        weight = clip_factors(np.sqrt(pulls + energies), _ROW_BOUND)
    energy = codes.per_atom(squares * weight[:, :, None], len(atoms)).astype(np.float32)[:, None]
    pull = dictionary.gradient(rows, codes, weight)
    # Fixed gossip rounds leave the sites' atoms apart. Sending them along draws them together.
    drift = atoms if job.gossip_rounds or job.first_classifier == "local" else None
    if drift is not None:
        pull += energy / batch.stride * drift

    values = np.hstack([pull, _ENERGY_SCALE * energy])[usage.supported]
    blur = _ROW_BOUND / math.sqrt(values.shape[1]) * whole_run(batch.passes, _AVERAGING_GAIN)
    most = batch.most * (1 if job.protected else 1024)  # unclipped codes can be long
    total = yield Contribution(Kind.ATOMS, values, _ROW_BOUND, blur, 1 - USAGE_SHARE, most)

    moved, updated = total.values[:, :-1], atoms.copy()
    if drift is None:
        # An atom whose rows weigh little against the noise moves little.
        damping = 2 * total.noise * math.sqrt(atoms.shape[1]) + 1e-6
        weighed = np.maximum(total.values[:, -1:], 0) / _ENERGY_SCALE + damping
        moved = atoms[usage.supported] + moved * (batch.stride / weighed)
    updated[usage.supported] = unit_rows(moved)
    return _revive(updated, dictionary.starts, usage.supported, random), usage.loss


def _revive(
    atoms: np.ndarray, starts: np.ndarray, supported: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Put each unused atom next to a used one of its group, whose rows they will then share."""
    for group in np.unique(np.searchsorted(starts, np.flatnonzero(~supported), "right") - 1):
        members = np.arange(starts[group], starts[group + 1])
        idle, busy = members[~supported[members]], members[supported[members]]
        if len(busy):
            atoms[idle] = near(atoms[random.choice(busy, len(idle))], 0.3, random)
    return atoms


def near(atoms: np.ndarray, distance: float, random: np.random.Generator) -> np.ndarray:
    """Unit atoms at about this distance from the given ones, in seeded directions."""
    away = random.standard_normal(atoms.shape, np.float32)
    return unit_rows(atoms + away * np.float32(distance / math.sqrt(atoms.shape[1])))

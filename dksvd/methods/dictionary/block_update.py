"""The block update: one power step of the paper for all atoms, in one message.

For atom k that step is (XᵀR)ₖ + ‖xₖ‖²·dₖ. Atoms that share rows would overshoot if each took it in
full at once, so each goes part of the way.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind, repetition_factor
from dksvd.aggregation.layout import Layout
from dksvd.engine.stage import Summing
from dksvd.methods.dictionary.options import DictionaryMethod
from dksvd.sparse.dictionary import Codes, Dictionary, unit_rows
from dksvd.sparse.gradient import count_users

STEP_SIZE = 0.7  # the part of its power step that an atom usually takes
USAGE_SHARE = 0.1  # of a step's privacy budget
_SENSITIVITY = 0.5  # ‖x‖·‖r‖ is at most this for a unit row that is coded by orthogonal atoms
_ENERGY_SCALE = 0.25  # so that the squared coefficients add little to the sensitivity
_RESIDUAL_ROUNDING = 1e-3  # the kernel's squared residual may be too low by so much
# A site that holds all but one of an atom's rows is left with that row's gradient, which is alike
# at each step. This keeps the average of a run about 30° off it.
_MAX_AVERAGING_GAIN = math.sqrt(3)
_REVIVAL_DISTANCE = 0.3  # near enough to a used atom to take over some of its rows
_SKIP_DISTANCE = 0.05  # enough to change the codes, and little enough to lose no progress


@dataclass(frozen=True)
class Batch:
    """One site's coded rows in a step, and what all sites know of the step."""

    dictionary: Dictionary
    rows: np.ndarray
    codes: Codes
    layout: Layout
    expected_rows: float  # in the whole federation
    passes: float  # the times that the stage sums each row

    @property
    def max_rows(self) -> float:
        """Safely above the rows at any one site, whatever the sampling and the count's noise."""
        return 2 * self.expected_rows + 4096


@dataclass(frozen=True)
class Usage:
    supported: np.ndarray  # whether enough rows use each atom for it to be summed
    loss: float  # the mean over the federation's rows


def count_usage(
    job: DictionaryMethod, batch: Batch, active: np.ndarray, losses: np.ndarray
) -> Summing[Usage]:
    """Sum how many rows use each atom, and the rows' losses, each within 0 to 1.

    active (rows, groups) is not zero for the codes that will count in the sum that follows.
    """
    codes, atoms = batch.codes, len(batch.dictionary.atoms)
    # A row counts in full for the atoms of two classes: its own, and the nearest rival.
    max_uses = codes.value.shape[2] * min(2, codes.value.shape[1])
    counts = count_users(codes.index, codes.value, active != 0, max_uses, atoms)
    total = yield Contribution(
        Kind.USAGE,
        np.append(counts, [len(losses), np.clip(losses, 0, 1).sum(dtype=float)]),
        sensitivity=math.sqrt(max_uses + 2),
        min_noise=repetition_factor(batch.passes),
        share=USAGE_SHARE,
        max_rows=batch.max_rows,
        preliminary=True,
    )
    rows, loss = total.values[atoms:]
    return Usage(job.safeguards.supported(total)[:atoms], max(0, loss) / max(1, rows))


def block_update(
    job: DictionaryMethod, batch: Batch, random: np.random.Generator, step_size: float = STEP_SIZE
) -> Summing[tuple[np.ndarray, float]]:
    """The next atoms, and the mean squared residual under the present ones."""
    dictionary, codes, atoms = batch.dictionary, batch.codes, batch.dictionary.atoms
    usage = yield from count_usage(job, batch, np.ones_like(codes.residual), codes.residual[:, 0])
    squares = codes.value**2
    squared_lengths = squares.sum(axis=2) * (codes.residual + _RESIDUAL_ROUNDING)
    squared_lengths += _ENERGY_SCALE**2 * (squares**2).sum(axis=2)
    weight = job.safeguards.clip_factors(np.sqrt(squared_lengths), _SENSITIVITY)
    energy = codes.per_atom(squares * weight[:, :, None], len(atoms)).astype(np.float32)[:, None]
    gradient = dictionary.gradient(batch.rows, codes, weight)
    # In the paper's variants the sites' atoms differ. Sending them along draws them together.
    sends_atoms = job.gossip_rounds or job.first_classifier == "local"
    if sends_atoms:
        gradient += energy / step_size * atoms

    values = np.hstack([gradient, _ENERGY_SCALE * energy])[usage.supported]
    growth = repetition_factor(batch.passes, _MAX_AVERAGING_GAIN)
    total = yield Contribution(
        Kind.ATOMS,
        values,
        _SENSITIVITY,
        min_noise=_SENSITIVITY / math.sqrt(values.shape[1]) * growth,
        share=1 - USAGE_SHARE,
        max_rows=batch.max_rows * job.profile.unclipped_headroom,
        iterative=True,
        layouts=(replace(batch.layout, updated=np.flatnonzero(usage.supported)),),
    )

    moved, updated = total.values[:, :-1], atoms.copy()
    if not sends_atoms:
        # An atom whose rows weigh little against the noise moves little.
        damping = 2 * total.noise * math.sqrt(atoms.shape[1]) + 1e-6
        energies = np.maximum(total.values[:, -1:], 0) / _ENERGY_SCALE + damping
        moved = atoms[usage.supported] + moved * (step_size / energies)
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
            atoms[idle] = perturb(atoms[random.choice(busy, len(idle))], random, _REVIVAL_DISTANCE)
    return atoms


def perturb(
    atoms: np.ndarray, random: np.random.Generator, distance: float = _SKIP_DISTANCE
) -> np.ndarray:
    """Unit atoms at about this distance from the given ones, in seeded directions."""
    away = random.standard_normal(atoms.shape, np.float32)
    return unit_rows(atoms + away * np.float32(distance / math.sqrt(atoms.shape[1])))

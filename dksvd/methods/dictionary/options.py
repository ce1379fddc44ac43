"""The options that the dictionary methods share, and what each level of protection changes."""

from dataclasses import dataclass
from typing import Literal

from dksvd.base.limits import MAX_ATOMS, MAX_SPARSITY
from dksvd.engine.job import option
from dksvd.engine.state import State
from dksvd.methods.method import Demand, Method
from dksvd.models.dictionary import DictionaryClassifier

PAPER_ATOMS_PER_CLASS, PAPER_SPARSITY = 100, 10

# Measured bytes: for each value of the atoms, in all the copies that one step makes; and for each
# coefficient of a usual batch of codes.
_BYTES_PER_ATOM_VALUE, _BYTES_PER_CODE_PLACE = 80, 4096 * 32


@dataclass(frozen=True)
class Profile:
    """The settings that depend on the protection. The defaults here are for none."""

    # With fewer rows an atom, atoms would come to resemble single rows. --atoms cannot lower it.
    min_rows_per_atom: int = 0
    # An atom with few users can settle on one outlying row, so a warm-up keeps at least so many.
    min_users_per_atom: int = 0
    # Whether rows are left out that a model could fit only by memorising them.
    drops_outliers: bool = False
    # The rows in a class mean, as a share of the batch limit.
    mean_batch_share: float = 0.25
    # Dictionary learning without labels takes so many times more rows, against the noise.
    batch_factor: int = 1
    # How many times its sensitivity one row may add, as codes are clipped only for protection.
    unclipped_headroom: int = 1024


_PROFILES = {
    "none": Profile(),
    "default": Profile(8, 48, drops_outliers=True, batch_factor=2, unclipped_headroom=1),
    # Here the noise bounds what one row can teach, and only more rows can outweigh it.
    "epsilon": Profile(8, 48, mean_batch_share=1, batch_factor=16, unclipped_headroom=1),
}


class DictionaryMethod(Method):
    scaling: Literal["auto", "none", "center", "standard"] = option(
        "auto", "what is done to columns before rows are scaled to length one"
    )
    atoms: int | None = option(None, "atoms in all", ge=1, le=MAX_ATOMS)
    sparsity: int | None = option(None, "atoms that code one row", ge=1, le=MAX_SPARSITY)
    warmup: int | None = option(None, "iterations of per-class K-SVD first", ge=0, le=100_000)
    gamma: float = option(0.83, "dksvd: weight of the labels, γ in eq. 2", gt=0, le=1e4)
    beta: float = option(1.0, "dksvd: ridge penalty, β in eq. 11", gt=0, le=1e9)
    first_classifier: Literal["federated", "local"] = option(
        "federated", "dksvd: fit the first W from the sums, or at each site as in eq. 10-12"
    )
    decision: Literal["signed", "absolute"] = option(
        "signed", "dksvd: the largest score wins, or the largest magnitude as in the paper"
    )
    schedule: Literal["block", "per-atom"] = option(
        "block", "update all atoms in one message, or one by one as in the paper"
    )
    power_steps: int = option(10, "per-atom: power-method steps an atom", ge=1, le=10_000)

    @property
    def profile(self) -> Profile:
        return _PROFILES[self.safeguards.level]

    def conflicts(self) -> dict[str, bool]:
        return super().conflicts() | {
            "--sparsity cannot exceed --atoms": (self.sparsity or 0) > (self.atoms or MAX_ATOMS),
            "--schedule per-atom shows rows to neighbours, so it needs --protection none": (
                self.schedule == "per-atom" and self.protected
            ),
            "--first-classifier local puts a site's own rows in its atoms, so it needs "
            "--protection none": self.first_classifier == "local" and self.protected,
        }

    def demand(self, features: int, classes: int, state: State | None = None) -> Demand:
        classifier = state and state.get(DictionaryClassifier)
        atoms = len(classifier.atoms) if classifier else self.atoms
        likely = atoms or PAPER_ATOMS_PER_CLASS * classes
        memory = super().demand(features, classes).memory_bytes
        memory += likely * (_BYTES_PER_ATOM_VALUE * features + self.gram_bytes(likely, classes))
        memory += _BYTES_PER_CODE_PLACE * classes * (self.sparsity or PAPER_SPARSITY)
        sizes = {"--atoms": self.atoms, "--warmup": self.warmup, "--iterations": self.iterations}
        unset = tuple(name for name, given in sizes.items() if given is None)
        return Demand(memory, (self.iterations or 0) + (self.warmup or 0), atoms or 0, unset)

    def gram_bytes(self, atoms: int, classes: int) -> int:
        """For one atom's products with the others of its class: three copies in float32."""
        return 12 * atoms // classes

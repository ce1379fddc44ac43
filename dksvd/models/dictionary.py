"""A trained dictionary with its decision rule."""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from dksvd.base.limits import MAX_SPARSITY
from dksvd.base.records import Array, require_shapes
from dksvd.models.predictor import Predictor, Prototypes
from dksvd.models.scaler import Scaler
from dksvd.sparse.dictionary import Dictionary

RESIDUAL_FLOOR = np.float32(1e-3)
"""Added to squared residuals before their logarithm, so that no fit is infinitely sure."""


class DictionaryClassifier(Predictor):
    extractor: Scaler
    atoms: Array  # (atoms, extractor.width), of length one, class after class
    sizes: Array  # the atoms that each class started with
    sparsity: int = Field(ge=1, le=MAX_SPARSITY)
    order_recursive: bool = False
    # A row's residual includes this times its squared coefficients. It spreads a code over similar
    # atoms, which smooths the decision and keeps a few atoms from spanning all of a small space.
    code_penalty: float = Field(0.0, ge=0)
    # W of eq. 8, (atoms, classes). Without it, each class codes a row and the least residual wins.
    weights: Array | None = None
    absolute: bool = False  # whether a score is a magnitude, as in the paper

    @cached_property
    def dictionary(self) -> Dictionary:
        groups = self.sizes if self.weights is None else None
        dictionary = Dictionary(self.atoms, groups, self.order_recursive)
        if self.code_penalty:
            atom, starts = np.arange(len(self.atoms)), dictionary.starts
            within_group = atom - np.repeat(starts[:-1], np.diff(starts))
            dictionary.gram[atom, within_group] += self.code_penalty
        return dictionary

    @property
    def classes(self) -> int:
        return len(self.sizes)

    @property
    def summary(self) -> str:
        return f"{len(self.atoms):,} atoms and sparsity {self.sparsity}"

    @property
    def prototypes(self) -> Prototypes:
        return Prototypes("atom", self.atoms, self.sizes)

    @property
    def extra_operations(self) -> int:
        return self.sparsity * (len(self.atoms) * self.sparsity + self.classes)

    @property
    def working_bytes(self) -> int:
        """For the Gram matrix."""
        return (
            4 * len(self.atoms) * int(self.sizes.max() if self.weights is None else len(self.atoms))
        )

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """Eq. 9 if there is a W, and otherwise the negative logarithm of each class's residual."""
        if self.weights is None:
            return -np.log(self.dictionary.squared_residuals(rows, self.sparsity) + RESIDUAL_FLOOR)
        codes = self.dictionary.code(rows, self.sparsity)
        scores = np.einsum("rs,rsc->rc", codes.value[:, 0], self.weights[codes.index[:, 0]])
        return np.abs(scores) if self.absolute else scores

    def own_losses(self, rows: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        residuals = self.dictionary.squared_residuals(rows, self.sparsity)
        return {"residual": residuals[np.arange(len(rows)), labels if self.weights is None else 0]}

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        sizes = self.sizes
        if sizes.ndim != 1 or sizes.dtype.kind != "i" or not sizes.any() or sizes.min() < 0:
            raise ValueError("the atoms per class are not counts")
        atoms = sum(sizes.tolist())  # in Python's integers, which do not overflow
        require_shapes(
            (self.atoms, (atoms, self.extractor.width)), (self.weights, (atoms, len(sizes)))
        )
        return self

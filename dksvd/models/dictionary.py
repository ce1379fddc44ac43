"""A trained dictionary with its decision rule."""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from dksvd.base.limits import MAX_SPARSITY
from dksvd.base.records import Array, Record
from dksvd.models.scaler import Scaler
from dksvd.sparse.dictionary import Dictionary

ENERGY_FLOOR = 1e-3
"""Added to squared residuals before their logarithm, so that no fit is infinitely sure."""

NEVER = -1e4
"""The logit of a class that had too few rows to learn from."""


class Ridge(Record):
    """A linear classifier on the scaled rows."""

    weights: Array  # (scaler.width, classes)
    intercept: Array

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.weights + self.intercept


class DictionaryClassifier(Record):
    scaler: Scaler
    atoms: Array  # (atoms, scaler.width), of length one, class after class
    sizes: Array  # atoms that each class started with
    sparsity: int = Field(ge=1, le=MAX_SPARSITY)
    order_recursive: bool = False
    # A row's residual includes this times its squared coefficients. It spreads a code over similar
    # atoms, which smooths the decision and keeps a few atoms from spanning all of a small space.
    code_penalty: float = Field(0.0, ge=0)
    # W of eq. 8, (atoms, classes). Without it, each class codes a row and least residual wins.
    weights: Array | None = None
    absolute: bool = False
    sharpness: float = 1.0  # from scores to logits
    ridge: Ridge | None = None
    blend: float = 0.0  # from the ridge classifier's scores to logits
    bias: Array | None = None

    @cached_property
    def dictionary(self) -> Dictionary:
        groups = self.sizes if self.weights is None else None
        dictionary = Dictionary(self.atoms, groups, self.order_recursive)
        if self.code_penalty:
            atom, starts = np.arange(len(self.atoms)), dictionary.starts
            within_group = atom - np.repeat(starts[:-1], np.diff(starts))
            dictionary.gram[atom, within_group] += self.code_penalty
        return dictionary

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """(rows, classes) for scaled rows; the highest wins."""
        if self.weights is None:
            return -np.log(
                self.dictionary.squared_residuals(rows, self.sparsity) + np.float32(ENERGY_FLOOR)
            )
        codes = self.dictionary.code(rows, self.sparsity)
        scores = np.einsum("rs,rsc->rc", codes.value[:, 0], self.weights[codes.index[:, 0]])
        return np.abs(scores) if self.absolute else scores

    def logits(self, rows: np.ndarray) -> np.ndarray:
        logits = self.sharpness * self.scores(rows).astype(np.float64)
        if self.ridge:
            logits += self.blend * self.ridge.scores(rows)
        if self.bias is not None:
            logits += self.bias
        logits[:, self.sizes == 0] = NEVER
        return logits

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        """The kernels do not check bounds, so a file must not get past here with wrong sizes."""
        sizes, scaler = self.sizes, self.scaler
        if sizes.ndim != 1 or sizes.dtype.kind != "i" or not len(sizes) or sizes.min() < 0:
            raise ValueError("the atoms per class are not counts")
        atoms, features = sum(sizes.tolist()), (scaler.gain.size,)
        expected = [
            (self.atoms, (atoms, scaler.width)),
            (self.weights, (atoms, len(sizes))),
            (self.bias, sizes.shape),
            (scaler.metric, features * 2),
            *((array, features) for array in (scaler.fill, scaler.center, scaler.gain)),
        ]
        if self.ridge:
            expected.append((self.ridge.weights, (scaler.width, len(sizes))))
            expected.append((self.ridge.intercept, sizes.shape))
        for array, shape in expected:
            if array is not None and (array.shape != shape or not np.isfinite(array).all()):
                raise ValueError("an array has the wrong shape or is not finite")
        if not atoms:
            raise ValueError("there are no atoms")
        return self


def softmax(logits: np.ndarray) -> np.ndarray:
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)

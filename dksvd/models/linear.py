"""A linear classifier."""

from typing import Self

import numpy as np
from pydantic import model_validator

from dksvd.base.records import Array, require_shapes
from dksvd.models.basis import PiecewiseLinear
from dksvd.models.predictor import Predictor


class LinearClassifier(Predictor):
    weights: Array  # (extractor.width, classes)
    intercept: Array

    @property
    def classes(self) -> int:
        return len(self.intercept)

    @property
    def summary(self) -> str:
        if isinstance(self.extractor, PiecewiseLinear):
            return f"logistic regression on {self.extractor.width - 1:,} terms"
        return "a linear classifier"

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.weights + self.intercept

    def changes(self, inputs: np.ndarray, typical: np.ndarray, spans: np.ndarray) -> np.ndarray:
        """Each term of a piecewise-linear basis has one input, so only a span's own terms move."""
        if not isinstance(basis := self.extractor, PiecewiseLinear):
            return super().changes(inputs, typical, spans)
        moves = basis.apply(typical[None]) - basis.apply(inputs)
        terms = spans[basis.source] == np.arange(spans[-1] + 1)[:, None]
        return np.array([moves[:, own] @ self.weights[own] for own in terms])

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        classes = self.intercept.size
        require_shapes(
            (self.weights, (self.extractor.width, classes)), (self.intercept, (classes,))
        )
        return self

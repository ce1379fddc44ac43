"""A piecewise-linear basis, on which a linear classifier is a sum of one curve for each column."""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from dksvd.base.records import Array, require_shapes
from dksvd.models.predictor import FeatureExtractor
from dksvd.sparse.compiling import kernel


class PiecewiseLinear(FeatureExtractor):
    """Each feature is (clip(input, low, high) − center)·gain, or `fill` if the input is missing.

    That is a ramp between two knots, or a category. If low and high are equal, it only marks a
    missing value, or is a constant.
    """

    input_count: int = Field(ge=1)
    source: Array  # the input of each feature
    low: Array
    high: Array
    center: Array
    gain: Array
    fill: Array

    @property
    def inputs(self) -> int:
        return self.input_count

    @property
    def width(self) -> int:
        return len(self.source)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return _ramps(np.require(rows, float, ["C", "W"]), *self._flattened)

    @cached_property
    def _flattened(self) -> tuple[np.ndarray, np.ndarray]:
        parts = np.array([self.low, self.high, self.center, self.gain, self.fill], float)
        return self.source.astype(np.uint64), parts

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        arrays = self.source, self.low, self.high, self.center, self.gain, self.fill
        require_shapes(*((array, (self.source.size,)) for array in arrays))
        if not self.width:
            raise ValueError("a basis has no feature")
        if not np.isin(self.source, np.arange(self.inputs)).all():
            raise ValueError("a feature has no input")
        return self


@kernel
def _ramps(rows: np.ndarray, source: np.ndarray, parts: np.ndarray) -> np.ndarray:
    low, high, center, gain, fill = parts[0], parts[1], parts[2], parts[3], parts[4]
    features = np.empty((len(rows), len(source)), np.float32)
    values = np.empty(len(source))  # gathered first, so that the second loop becomes SIMD
    for row in range(len(rows)):
        for at in range(len(source)):
            values[at] = rows[row, source[at]]
        for at in range(len(source)):
            value, missing = values[at], fill[at]
            ramp = (min(max(value, low[at]), high[at]) - center[at]) * gain[at]
            features[row, at] = missing if np.isnan(value) else ramp
    return features


def warm_up() -> None:
    """Compile the kernel, or load it from the cache."""
    _ramps(np.zeros((1, 1)), np.zeros(1, np.uint64), np.zeros((5, 1)))

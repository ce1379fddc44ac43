"""From features to rows of length one, which is what bounds one row's effect on a sum."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeInt, model_validator
from scipy.special import ndtr

from dksvd.base.records import Array, Record, Tagged, require_shapes
from dksvd.models.predictor import FeatureExtractor
from dksvd.models.quantiles import Quantiles
from dksvd.sparse.dictionary import unit_rows

Scaling = Literal["none", "center", "standard"]

_MAX_STANDARD_SCORE = 8.0  # a wilder value would be all that is left of its row
_MAX_OTHER_SCORE = 1e12  # only so that squares do not overflow
# A signal, such as an image or a spectrum, has at least so many columns, and none varies more than
# so many times the upper quartile of the standard deviations.
MIN_SIGNAL_COLUMNS, _MAX_SIGNAL_STD_RATIO = 48, 3
# Where the squared mean is within this range of the variance, rows need no constant column.
_UNCENTERED_RANGE = 0.25, 2
# A column has a long tail if its standard deviation is so many times its interquartile range. It
# is then replaced by its normal scores, between these knots.
_MAX_STD_PER_IQR = 1.85
_NORMAL_SCORES = np.linspace(-2.5, 2.5, 21)
# However many features an encoder has, they weigh as much as so many ordinary columns together.
_MIN_ENCODED_VARIANCE, _ENCODED_PER_ORDINARY = 16, 1


class Warps(Record):
    """Piecewise-linear maps from some columns' values to their normal scores."""

    columns: tuple[NonNegativeInt, ...]
    knots: Array  # (columns, knots), the values that map to scores
    scores: Array


class Moments(Tagged):
    """The federation's figures for each feature, over the rows that have it."""

    mean: Array
    std: Array  # zero for a constant column
    present: Array  # the share of rows with a value
    scaling: Scaling | None = None  # set by features that are made for one scaling
    warps: Warps | None = None  # for the scaling "standard"
    # The first and the end of an encoder's features, if they stand beside ordinary columns.
    encoded: tuple[int, int] | None = None


class Scaler(FeatureExtractor):
    """clip((features − center)·gain, ±limit), then a constant column, then length one.

    The constant lets a subspace stand for a plane that misses the origin, and keeps a row's
    distance from the center in its direction.
    """

    scaling: Scaling
    fill: Array  # in place of missing values
    center: Array
    gain: Array
    limit: float
    constant: float
    metric: Array | None = None  # (features, features), learned: it multiplies the clipped features
    warps: Warps | None = None  # they come first

    @property
    def inputs(self) -> int:
        return len(self.gain)

    @property
    def width(self) -> int:
        return self.inputs + (self.constant != 0)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), self.width), np.float32)
        scaled, kind = out[:, : self.inputs], rows.dtype
        with np.errstate(over="ignore", invalid="ignore"):
            centered = rows - self.center.astype(kind)
            if warps := self.warps:
                for column, knots in zip(warps.columns, warps.knots, strict=True):
                    centered[:, column] = np.interp(rows[:, column], knots, warps.scores)
            np.multiply(centered, self.gain.astype(kind), out=scaled, casting="unsafe")
        if (missing := np.isnan(scaled)).any():
            np.copyto(scaled, (self.fill - self.center) * self.gain, "unsafe", missing)
        np.clip(scaled, -self.limit, self.limit, out=scaled)
        out[:, self.inputs :] = self.constant
        return self.apply_metric(unit_rows(out))

    def apply_metric(self, rows: np.ndarray) -> np.ndarray:
        """From unit rows without the metric to unit rows with it."""
        if self.metric is None:
            return rows
        features, constant = np.hsplit(rows, [self.inputs])
        return unit_rows(np.hstack([features @ self.metric, constant]))

    def invert(self, vectors: np.ndarray) -> np.ndarray:
        directions, constant = np.hsplit(vectors, [self.inputs])
        if self.metric is not None:
            directions = directions @ np.linalg.pinv(self.metric)
        # An atom and its negative code alike, so take the one that points the way the rows do.
        backwards = (constant if constant.size else directions).sum(axis=1, keepdims=True) < 0
        return unit_rows(np.where(backwards, -directions, directions))

    @property
    def input_scale(self) -> np.ndarray:
        return math.sqrt(self.inputs) / np.where(self.gain > 0, self.gain, np.inf)

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        features = (self.gain.size,)
        vectors = ((array, features) for array in (self.fill, self.center, self.gain))
        require_shapes((self.metric, features * 2), *vectors)
        if warps := self.warps:
            knots = (warps.scores.size,)
            require_shapes((warps.knots, (len(warps.columns), *knots)), (warps.scores, knots))
            if max(warps.columns, default=0) >= self.inputs:
                raise ValueError("a warp is for a column that does not exist")
        return self


def make_scaler(moments: Moments, scaling: Scaling | Literal["auto"] = "auto") -> Scaler:
    mean, std = moments.mean, moments.std
    scaling = likely_scaling(moments) if scaling == "auto" else scaling
    variance = float(len(mean))  # of all scaled features together
    if warps := moments.warps if scaling == "standard" else None:
        warped = np.isin(np.arange(len(mean)), warps.columns)
        mean, std = np.where(warped, 0, mean), np.where(warped, 1, std)
    if scaling == "standard":
        size = np.where(std > 0, std, np.inf)
        if moments.encoded:
            start, end = moments.encoded
            ordinary = len(mean) - (end - start)
            encoded = max(_MIN_ENCODED_VARIANCE, ordinary * _ENCODED_PER_ORDINARY)
            size[start:end] *= math.sqrt((end - start) / encoded)
            variance = ordinary + encoded
    else:
        squares = std**2 + (mean**2 if scaling == "none" else 0)
        size = np.full(len(mean), np.sqrt(squares.mean()) or 1.0)
    return Scaler(
        scaling=scaling,
        fill=mean,
        center=np.zeros_like(mean) if scaling == "none" else mean,
        gain=1 / size,
        limit=_MAX_STANDARD_SCORE if scaling == "standard" else _MAX_OTHER_SCORE,
        constant=0.0 if scaling == "none" else math.sqrt(variance),
        warps=warps,
    )


def with_warps(moments: Moments, quantiles: Quantiles) -> Moments:
    """A long tail or a sentinel value would otherwise squeeze a column's usual values together."""
    ranges = np.ptp(quantiles.at([0.25, 0.75]), axis=1)
    long = (ranges > 0) & (moments.std[: len(ranges)] > _MAX_STD_PER_IQR * ranges)
    if not long.any():
        return moments
    knots, columns = quantiles.at(ndtr(_NORMAL_SCORES))[long], np.flatnonzero(long).tolist()
    return moments.replace(warps=Warps(columns=columns, knots=knots, scores=_NORMAL_SCORES))


def likely_scaling(moments: Moments) -> Scaling:
    """Many columns on one scale are a signal, whose quiet columns must stay quiet."""
    if moments.scaling:
        return moments.scaling
    std = moments.std[moments.std > 0]
    if len(std) < MIN_SIGNAL_COLUMNS or std.max() > _MAX_SIGNAL_STD_RATIO * np.quantile(std, 0.75):
        return "standard"
    # A subspace holds −y with y. So rows about the origin need the constant, as do rows far off it.
    low, high = _UNCENTERED_RANGE
    return "none" if low < (moments.mean**2).sum() / (std**2).sum() < high else "center"

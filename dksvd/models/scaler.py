"""From features to the unit rows that dictionaries code."""

from typing import Literal

import numpy as np

from dksvd.base.records import Array, Record
from dksvd.sparse.dictionary import unit_rows

Scaling = Literal["none", "center", "standard"]


class Moments(Record):
    """The federation's figures for each feature, over the rows that have it."""

    mean: Array
    spread: Array  # standard deviation; zero for a constant column
    present: Array  # share of rows with a value
    scaling: Scaling | None = None  # set by features that are made for one scaling


class Scaler(Record):
    """clip((features − center)·gain, ±reach), then a constant column, then length one.

    The constant lets a subspace stand for a flat that misses the origin, and keeps a row's
    distance from the center in its direction.
    """

    scaling: Scaling
    fill: Array
    center: Array
    gain: Array
    reach: float
    constant: float
    metric: Array | None = None  # (features, features), learned: it multiplies the clipped features

    @property
    def width(self) -> int:
        return len(self.gain) + (self.constant != 0)

    def apply(self, features: np.ndarray) -> np.ndarray:
        rows = np.empty((len(features), self.width), np.float32)
        scaled, kind = rows[:, : len(self.gain)], features.dtype
        with np.errstate(over="ignore", invalid="ignore"):
            centered = features - self.center.astype(kind)
            np.multiply(centered, self.gain.astype(kind), out=scaled, casting="unsafe")
        if (missing := np.isnan(scaled)).any():
            np.copyto(scaled, (self.fill - self.center) * self.gain, "unsafe", missing)
        np.clip(scaled, -self.reach, self.reach, out=scaled)
        rows[:, len(self.gain) :] = self.constant
        return self.measured(unit_rows(rows))

    def measured(self, rows: np.ndarray) -> np.ndarray:
        """From unit rows without the metric to unit rows with it."""
        if self.metric is None:
            return rows
        features, constant = np.hsplit(rows, [len(self.gain)])
        return unit_rows(np.hstack([features @ self.metric, constant]))


def make_scaler(moments: Moments, scaling: Scaling) -> Scaler:
    mean, spread = moments.mean, moments.spread
    if scaling == "standard":
        size = np.where(spread > 0, spread, np.inf)
    else:
        squares = spread**2 + (mean**2 if scaling == "none" else 0)
        size = np.full(len(mean), np.sqrt(squares.mean()) or 1.0)
    return Scaler(
        scaling=scaling,
        fill=mean,
        center=np.zeros_like(mean) if scaling == "none" else mean,
        gain=1 / size,
        reach=8.0 if scaling == "standard" else 1e12,
        constant=0.0 if scaling == "none" else float(np.sqrt(len(mean))),
    )


def likely_scaling(moments: Moments) -> Scaling:
    """Many columns on one scale are pixels or spectra, whose quiet columns must stay quiet."""
    if moments.scaling:
        return moments.scaling
    spread = moments.spread[moments.spread > 0]
    if len(spread) < 48 or spread.max() > 3 * np.quantile(spread, 0.75):
        return "standard"
    # A subspace holds −y with y. So rows about the origin need the constant, as do rows far off it.
    return "none" if 0.25 < (moments.mean**2).sum() / (spread**2).sum() < 2 else "center"

"""Everything that a method can send out of a site is a Contribution, of one of these kinds.

A step yields a Contribution and gets back its Sum over all sites. It has no other way out. Between the
two, dksvd.aggregation.aggregator adds the noise and the masks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from dksvd.base.limits import MAX_ROWS

MIN_SUPPORT = 5
"""Support: no name, class mean or atom is summed unless this many rows in all stand behind it."""


class Kind(IntEnum):
    """Mirrors the list in site.proto, which says what each holds."""

    NAME_COUNTS = 1
    NAMES = 2
    CLASS_COUNTS = 3
    HISTOGRAMS = 4
    MOMENTS = 5
    COVARIANCE = 6
    CLASS_MEANS = 7
    USAGE = 8
    ATOMS = 9
    REGRESSION = 10
    VALIDATION = 11
    EVALUATION = 12


@dataclass(frozen=True)
class Contribution:
    """One site's contribution to one sum.

    With a bound of zero, the values must follow from noisy answers alone. They are then added
    as they are, modulo 2⁶⁴.
    """

    kind: Kind
    values: np.ndarray
    bound: float  # the most that adding or removing one row moves values, in Euclidean length
    blur: float  # default protection: the standard deviation of the noise on each summed value
    share: float = 1.0  # --epsilon: the part of its step's privacy budget that this sum spends
    rows: float = MAX_ROWS  # no site has more rows in this sum; few rows allow 32-bit words


@dataclass(frozen=True)
class Sum:
    values: np.ndarray  # float32 or float64, shaped like the release
    noise: float  # the standard deviation of the noise in each value


@dataclass(frozen=True)
class Selection:
    """Asks which of a site's own keys pass a threshold once noise is added. Nothing is sent.

    This is partition selection. It is the only way that a step may learn which keys exist.
    """

    counts: Mapping[Any, int]  # the rows here that hold each key
    keys_per_row: int
    share: float = 1.0  # as in Contribution


@dataclass(frozen=True)
class Selected:
    counts: Mapping[Any, float]  # noisy. Without protection nothing is selected.
    threshold: float


def clip_factors(lengths: np.ndarray, bound: float) -> np.ndarray:
    """What to multiply each row's contribution by, so that none is longer than bound."""
    return bound / np.maximum(lengths, bound)


def whole_run(passes: float, gain: float = 8.0) -> float:
    """Noise grows by this factor in long runs, so that averaging a run cuts it by gain at most."""
    return max(1.0, passes**0.5 / gain)

"""Everything that a method can send out of a site is a Contribution, of one of these kinds.

A step yields a Contribution and gets back its Sum over all sites. It has no other way out. Between
the two, the aggregator adds the noise and the masks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from dksvd.aggregation.layout import Layout
from dksvd.base.limits import MAX_ROWS

MIN_SUPPORT = 5
"""No name, class mean or atom is summed unless this many rows in all stand behind it."""


class Kind(IntEnum):
    """Mirrors the list in site.proto, which says what each holds. It is only a label."""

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
    CONSISTENCY = 13
    GRADIENTS = 20
    GRADIENT_HISTOGRAMS = 21
    IMPORTANCE = 22


@dataclass(frozen=True)
class Contribution:
    """One site's part of one sum."""

    kind: Kind
    values: np.ndarray
    # The L2 sensitivity: the most that adding or removing one row moves the values. If it is zero,
    # the values must follow from noisy answers alone, and they are added as they are, modulo 2⁶⁴.
    sensitivity: float
    min_noise: float  # the standard deviation of the noise in each value; --epsilon may raise it
    share: float = 1.0  # under --epsilon, the part of its step's privacy budget that it spends
    max_rows: float = MAX_ROWS  # no site has more rows in this sum; few rows allow shorter words
    # A small update that is repeated at each step. Gossip may carry it, after which the sites'
    # sums differ slightly, so no shape or decision may rest on it. It first tries 16 bits a value.
    iterative: bool = False
    preliminary: bool = False  # it only prepares the step's main sum, in the same phase
    layouts: tuple[Layout, ...] = ()  # none if the values are not sums of rows, such as counts


@dataclass(frozen=True)
class Sum:
    values: np.ndarray  # shaped like the contribution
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


def clip_factors(lengths: np.ndarray, limit: float) -> np.ndarray:
    """What to multiply each row's contribution by, so that none is longer than the limit."""
    return limit / np.maximum(lengths, limit)


def repetition_factor(passes: float, max_gain: float = 8.0) -> float:
    """How much the noise must grow in a stage that sums each row so many times.

    Averaging all the sums of the stage then cuts the noise by max_gain at most.
    """
    return max(1.0, passes**0.5 / max_gain)

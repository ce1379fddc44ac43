"""The features that logistic regression is fitted on, and which of them share a penalty."""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dksvd.base.records import Array, Record
from dksvd.engine.state import State
from dksvd.methods.tabular.columns import Column
from dksvd.models.basis import PiecewiseLinear
from dksvd.models.predictor import FeatureExtractor
from dksvd.models.scaler import Moments, likely_scaling, make_scaler

# A straight line is cut off so many standard deviations out, where a value is surely a mistake.
_MAX_STANDARD_SCORE = 32
_MIN_SHARE = 1e-3  # of rows with a value, where the noise hides them
_FENCE = 3  # interquartile ranges beyond a quartile, as Tukey has it
_ENCODED_VARIANCE = 8  # of an encoder's features together, beside 1 for a number column
# Bends say less than a line. Made smaller, they take less of the length that sets a row's noise.
_BEND_SIZE = 0.5
_DENSE_CONSTANT = 0.25  # beside a usual row of length one


class Role(IntEnum):
    CONSTANT = 0
    LINE = 1
    BEND = 2
    CATEGORY = 3
    MISSING = 4
    ENCODED = 5


class Design(Record):
    extractor: FeatureExtractor
    roles: Array
    groups: Array  # the features of one column in one role have the same number
    squares: Array  # each feature's mean square

    @property
    def length(self) -> float:
        """Of a usual row of features."""
        return math.sqrt(self.squares.sum())


class _Feature(NamedTuple):
    """As in PiecewiseLinear, with the feature's mean square."""

    role: Role
    source: int
    low: float = 0.0
    high: float = 0.0
    center: float = 0.0
    gain: float = 0.0
    fill: float = 0.0
    square: float = 1.0


def curved_design(state: State, columns: list[Column], knots: int) -> Design:
    """A line for each number column, and ramps that bend it. Their sum is a random walk."""
    features = []
    for column in columns:
        if len(column.sample) and len(own := column.knots(knots)) > 1:
            features.append(_ramps(Role.LINE, column, _fences(column.sample)))
            if len(own) > 2:
                features.append(_ramps(Role.BEND, column, own))
        features += [_categories(column, column.shares, centered=True), _missing(column)]
    return _design(state, [*features, _encoded(state)])


def straight_design(state: State, columns: list[Column]) -> Design:
    """The terms of a classical regression. A column's commonest category is its reference."""
    features = []
    for column in columns:
        if len(column.sample) and np.ptp(column.sample):
            mean, std = column.sample.mean(), column.sample.std()
            low, high = mean - _MAX_STANDARD_SCORE * std, mean + _MAX_STANDARD_SCORE * std
            features.append([_Feature(Role.LINE, column.source, low, high, mean, 1 / std)])
        others = column.shares.copy()
        if len(others):
            others[others.argmax()] = 0
        features += [_categories(column, others, centered=False), _missing(column)]
    return _design(state, features)


def dense_design(state: State) -> Design:
    """For signals, images and embeddings: the row itself, centered and of length one."""
    moments = state[Moments]
    scaler = make_scaler(moments, "standard" if likely_scaling(moments) == "standard" else "center")
    scaler = scaler.replace(constant=_DENSE_CONSTANT * scaler.constant)
    roles = np.append(np.full(scaler.inputs, Role.LINE), Role.CONSTANT)
    return Design(
        extractor=scaler, roles=roles, groups=roles, squares=np.full(len(roles), 1 / len(roles))
    )


def _fences(sample: np.ndarray) -> np.ndarray:
    """The range without far outliers, which would leave a line no slope among the usual values."""
    lower, upper = np.quantile(sample, [0.25, 0.75])
    if lower == upper:  # The column is mostly one value, which must not hide the others' spread.
        lower, upper = np.quantile(np.unique(sample), [0.25, 0.75])
    reach = _FENCE * (upper - lower)
    return np.clip([lower - reach, upper + reach], sample[0], sample[-1])


def _ramps(role: Role, column: Column, knots: np.ndarray) -> list[_Feature]:
    """One from each knot to the next. A line has a variance of one."""
    widths = np.diff(knots)
    heights = np.clip((column.sample[:, None] - knots[:-1]) / widths, 0, 1)
    centers, variances = knots[:-1] + widths * heights.mean(axis=0), heights.var(axis=0)
    gains = 1 / (widths * math.sqrt(variances.sum()))
    squares = max(1 - column.missing, _MIN_SHARE) * variances / variances.sum()
    if role == Role.BEND:
        gains, squares = _BEND_SIZE * gains, _BEND_SIZE**2 * squares
    return [
        _Feature(role, column.source, low, high, center, gain, 0, square)
        for low, high, center, gain, square in zip(
            knots[:-1], knots[1:], centers, gains, squares, strict=True
        )
    ]


def _categories(column: Column, shares: np.ndarray, centered: bool) -> list[_Feature]:
    if len(shares) < 2:
        return []
    shares = shares / max(shares.sum(), 1e-9) if centered else shares
    return [
        _Feature(Role.CATEGORY, column.source + at, 0, 1, share * centered, 1, 0, square)
        for at, share in enumerate(shares)
        if (square := share * (1 - share * centered)) > 0
    ]


def _encoded(state: State) -> list[_Feature]:
    """A line for each of an encoder's features, which lie between −1 and 1."""
    moments, places = state[Moments], state.encoding.columns.encoded
    if not places or not (std := moments.std[places.start]):
        return []
    square = _ENCODED_VARIANCE / len(places)
    gain = math.sqrt(square) / std
    return [_Feature(Role.ENCODED, at, -1, 1, moments.mean[at], gain, 0, square) for at in places]


def _missing(column: Column) -> list[_Feature]:
    """A step from −share to 1 − share, which has a mean of zero."""
    share = column.missing
    step = _Feature(Role.MISSING, column.source, 0, 0, share, 1, 1 - share, share * (1 - share))
    return [step] if 0 < share < 1 else []


def _design(state: State, groups: list[list[_Feature]]) -> Design:
    groups = [[_Feature(Role.CONSTANT, 0, center=-1, gain=1, fill=1)], *filter(None, groups)]
    fields = zip(*(feature for group in groups for feature in group), strict=True)
    arrays = dict(zip(_Feature._fields, map(np.array, fields), strict=True))
    roles, squares = arrays.pop("role"), arrays.pop("square")
    return Design(
        extractor=PiecewiseLinear(input_count=len(state[Moments].mean), **arrays),
        roles=roles,
        groups=np.repeat(np.arange(len(groups)), [*map(len, groups)]),
        squares=squares,
    )

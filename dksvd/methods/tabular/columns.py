"""What the sums tell of each column, and the knots and bins that follow from it."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.base.records import Array, Tagged
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import Census, State
from dksvd.models.explanation import column_spans
from dksvd.models.predictor import FeatureExtractor
from dksvd.models.quantiles import Quantiles
from dksvd.models.scaler import Moments

_LEVELS = (np.arange(1024) + 0.5) / 1024


class ColumnCounts(Tagged):
    """Zero where too few rows stand behind a count."""

    rows: float
    missing: Array  # for each column
    categories: Array  # for each category of each text column


@dataclass(frozen=True)
class Column:
    name: str
    source: int  # its first input
    missing: float  # the share of rows without a value
    sample: np.ndarray  # of a number column: evenly spaced quantiles, which stand in for its rows
    shares: np.ndarray  # of a text column: the share of rows in each category

    def knots(self, count: int) -> np.ndarray:
        """At most so many distinct values, ends included. A repeated value takes only one."""
        return thinned(np.unique(self.sample), count)


def thinned(values: np.ndarray, count: int) -> np.ndarray:
    """At most so many, evenly spread from the first to the last."""
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]


def describe_columns(state: State) -> list[Column]:
    """An encoded column has neither a sample nor shares."""
    counts, none = state[ColumnCounts], np.zeros(0)
    if quantiles := state.get(Quantiles):
        samples = quantiles.at(_LEVELS)
    else:
        moments, numbers = state[Moments], _numbers(state)
        samples = moments.mean[:numbers, None] + moments.std[:numbers, None] * ndtri(_LEVELS)
    shares = np.append(np.zeros(_numbers(state)), counts.categories / counts.rows)
    columns = state.encoding.columns
    return [
        Column(name, span.start, missing, none, none)
        if columns.pretrained and span.start in columns.encoded
        else Column(name, span.start, missing, samples[span.start], none)
        if span.start < len(samples)
        else Column(name, span.start, missing, none, shares[span])
        for (name, span), missing in zip(
            _spans(state).items(), np.minimum(counts.missing / counts.rows, 1), strict=True
        )
    ]


def _spans(state: State) -> dict[str, slice]:
    if state.get(FeatureExtractor):  # learned features have no names
        return {str(at + 1): slice(at, at + 1) for at in range(len(state[Moments].mean))}
    return column_spans(state.encoding)


def _numbers(state: State) -> int:
    return len(state[Moments].mean) - sum(map(len, state.encoding.categories))


def count_cells(site: Site, state: State) -> Summing[State]:
    starts = [span.start for span in _spans(state).values()]
    numbers = _numbers(state)
    own = np.zeros(len(starts) + len(state[Moments].mean) - numbers)
    for block in site.rows(state, "learning").blocks():
        values = block.features()
        own += np.hstack([np.isnan(values[:, starts]), values[:, numbers:] == 1]).sum(axis=0)
    total = yield Contribution(Kind.HISTOGRAMS, own, math.sqrt(len(starts)), min_noise=1)
    kept = site.job.safeguards.supported(total) & (total.values > 2 * total.noise)
    missing, categories = np.split(np.where(kept, total.values, 0.0), [len(starts)])
    rows = state[Census].learning.sum()
    return state.having(ColumnCounts(rows=rows, missing=missing, categories=categories))


STAGE = Stage("counting cells", count_cells, budget=0.04)

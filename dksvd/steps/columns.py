"""Describing a table's columns: numbers by their quantiles, and categories by their shares."""

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.base.errors import quoted
from dksvd.data.encoding import Encoding
from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, spending
from dksvd.engine.state import Census, State
from dksvd.models.scaler import Moments, with_warps
from dksvd.steps.quantiles import PRIVATE_SPLITS, SPLITS, as_quantiles, measure_histograms
from dksvd.steps.signals import measure_unit_rows

_CATEGORIES_SHARE = 0.2  # of the privacy budget
_ENCODED_SHARE = 0.3  # for an encoder's features, if there are other columns too


def describe_columns(site: Site, state: State) -> Summing[State]:
    encoding, census = state.encoding, state[Census]
    rate = min(1.0, batch_limit(encoding.width) / census.counts.sum())
    values = site.rows(state, "learning").sample(rate, state.step).features()
    describe = _describe_with_encoder if encoding.columns.pretrained else _describe_table
    splits = PRIVATE_SPLITS if site.job.epsilon else SPLITS
    return (yield from describe(state, values, census.learning.sum() * rate, splits))


STAGE = Stage("describing columns", describe_columns, sums=2 + SPLITS)


def _describe_with_encoder(
    state: State, values: np.ndarray, rows: float, splits: int
) -> Summing[State]:
    """Alone, the features are a signal. Other columns are a table, and only they get Quantiles."""
    start, end = state.encoding.columns.encoded.start, state.encoding.columns.encoded.stop
    alone = state.encoding.width == end - start
    share = 1.0 if alone else _ENCODED_SHARE
    encoded = yield from spending(share, measure_unit_rows(values[:, start:end], rows))
    if alone:
        return state.having(encoded)

    table = yield from spending(1 - share, _describe_table(state, values, rows, splits))
    ordinary = table[Moments]
    joined = {
        name: np.insert(getattr(ordinary, name), start, getattr(encoded, name))
        for name in ("mean", "std", "present")
    }
    return table.having(ordinary.replace(**joined, encoded=(start, end)))


def _describe_table(state: State, values: np.ndarray, rows: float, splits: int) -> Summing[State]:
    """Of all columns but an encoder's features."""
    encoding, encoded = state.encoding, state.encoding.columns.encoded
    numbers, _, one_hot = np.hsplit(values, [encoded.start, encoded.stop])
    share = 0.0 if not one_hot.shape[1] else _CATEGORIES_SHARE if numbers.shape[1] else 1.0
    found, present = yield from spending(1 - share, measure_histograms(numbers, rows, splits))
    quantiles = as_quantiles(found, present)
    mean, std = found.mean_and_std()
    std = np.where(np.ptp(quantiles.values, axis=1) > 0, std, 0)
    if share:
        shares, known = yield from spending(share, _category_shares(encoding, one_hot, rows))
        mean, std = np.append(mean, shares), np.append(std, np.sqrt(shares * (1 - shares)))
        present = np.append(present, known)

    # A column that has no value but one can still tell something by being missing.
    unused = (std == 0) & ((present == 0) | (present == 1))
    if names := [name for name, no in zip(encoding.columns.numbers, unused, strict=False) if no]:
        state = state.noting(f"Constant or nearly empty, and so without effect: {quoted(names)}.")
    described = Moments(mean=mean, std=std, present=present, scaling="standard")
    return state.having(with_warps(described, quantiles), quantiles)


def _category_shares(
    encoding: Encoding, one_hot: np.ndarray, rows: float
) -> Summing[tuple[np.ndarray, np.ndarray]]:
    """For each category, its share of its column's values, and that column's share of the rows."""
    sizes = [len(categories) for categories in encoding.categories if categories]
    own = np.nansum(one_hot, axis=0, dtype=float)
    total = yield Contribution(Kind.HISTOGRAMS, own, len(sizes) ** 0.5, min_noise=1)
    counts, column = np.maximum(total.values, total.noise), np.repeat(np.arange(len(sizes)), sizes)
    known = np.maximum(np.bincount(column, counts), 1)[column]
    return counts / known, np.minimum(known / rows, 1)

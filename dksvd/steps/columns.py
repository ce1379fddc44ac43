"""Describing the columns: a table's by their quantiles, and a signal's by their moments alone."""

import math
from functools import partial

import numpy as np
from scipy.special import ndtri

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind, clip_factors
from dksvd.data.encoding import Encoding
from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, spending
from dksvd.engine.state import Census, State
from dksvd.models.scaler import MIN_SIGNAL_COLUMNS, Moments, likely_scaling, with_warps
from dksvd.steps import moments
from dksvd.steps.quantiles import PRIVATE_SPLITS, SPLITS, as_quantiles, measure_histograms
from dksvd.steps.relevance import QUARTILES, measure_relevance

_SIGNAL_BATCH_SHARE = 0.25  # of the batch limit. Under --epsilon, more rows outweigh the noise.
_CATEGORIES_SHARE = 0.2  # of the privacy budget
_TRIAL_SHARE = 0.7  # for the moments of many columns, which may turn out to be no signal
_RELEVANCE_SHARE = 0.1
_CLEAR_EVIDENCE = 16  # in χ², which is four standard errors
# In a signal, at least this share of the columns tells the classes apart. Between two digits it is
# a fifth of the pixels or more, and it is a third if all columns matter to a random degree.
_MIN_TELLING_SHARE = 0.15
# Its quiet columns, with under this share of the mean variance, hold at most so much of the χ².
_QUIET_VARIANCE, _MAX_QUIET_EVIDENCE = 0.1, 0.3
_LENGTHS_SHARE, _UNIT_TOLERANCE = 0.03, 0.01  # the latter allows for half precision
_MAX_NAMED = 20
_ENCODED_SHARE = 0.3  # for an encoder's features, if there are other columns too
_UNIT_NOISE_ROWS = 2  # the length of the noise in a sum of rows of length one
_MIN_UNIT_VARIANCE = 0.01  # Noise can make the mean seem as long as the rows.


def describe_columns(site: Site, state: State, as_table: bool = False) -> Summing[State]:
    encoding, census = state.encoding, state[Census]
    if encoding.columns.pretrained:
        return (yield from _describe_with_encoder(site, state))
    is_table = as_table or bool(encoding.columns.texts)
    may_be_signal = encoding.width >= MIN_SIGNAL_COLUMNS and not is_table
    wanted = batch_limit(encoding.width)
    if may_be_signal and not site.job.epsilon:
        wanted = int(wanted * _SIGNAL_BATCH_SHARE)
    rate = min(1.0, wanted / census.counts.sum())
    rows = site.rows(state, "learning").sample(rate, state.step)
    values, expected, share = rows.features(), census.learning.sum() * rate, 1.0
    if may_be_signal and site.job.epsilon:
        share -= _LENGTHS_SHARE
        if (yield from spending(_LENGTHS_SHARE, _have_length_one(values, expected))):
            return state.having((yield from spending(share, measure_unit_rows(values, expected))))
    if may_be_signal:
        found = yield from spending(_TRIAL_SHARE, moments.measure(values, expected))
        share -= _TRIAL_SHARE
        if encoding.columns.encoder:
            return state.having(found)
        if likely_scaling(found) != "standard":
            check = _classes_differ_as_signals(state, values, rows.labels, found)
            if (yield from spending(_RELEVANCE_SHARE, check)):
                return state.having(found)
            share -= _RELEVANCE_SHARE
    splits = PRIVATE_SPLITS if site.job.epsilon else SPLITS
    return (yield from spending(share, _describe_table(state, values, expected, splits)))


STAGE = Stage("scaling", describe_columns, sums=2 + SPLITS)
TABLE_STAGE = Stage("quantiles", partial(describe_columns, as_table=True), sums=2 + SPLITS)


def _describe_with_encoder(site: Site, state: State) -> Summing[State]:
    """Alone, the features are a signal. Other columns are a table, and only they get Quantiles."""
    encoding, census = state.encoding, state[Census]
    start, end = encoding.columns.encoded.start, encoding.columns.encoded.stop
    rate = min(1.0, batch_limit(encoding.width) / census.counts.sum())
    values = site.rows(state, "learning").sample(rate, state.step).features()
    expected, alone = census.learning.sum() * rate, encoding.width == end - start
    share = 1.0 if alone else _ENCODED_SHARE
    encoded = yield from spending(share, measure_unit_rows(values[:, start:end], expected))
    if alone:
        return state.having(encoded)

    splits = PRIVATE_SPLITS if site.job.epsilon else SPLITS
    table = yield from spending(1 - share, _describe_table(state, values, expected, splits))
    ordinary = table[Moments]
    joined = {
        name: np.insert(getattr(ordinary, name), start, getattr(encoded, name))
        for name in ("mean", "std", "present")
    }
    return table.having(ordinary.replace(**joined, encoded=(start, end)))


def _classes_differ_as_signals(
    state: State, values: np.ndarray, labels: np.ndarray, found: Moments
) -> Summing[bool]:
    """A table's columns can be on one scale too. There a few of them, or quiet ones, tell all.

    Dictionaries see each column in proportion to its variance, so they would miss those.
    """
    learned = state[Census].learned
    if learned.sum() < 2 or state.encoding.columns.image_shape:
        return True
    quartiles = found.mean[:, None] + found.std[:, None] * ndtri(QUARTILES)
    evidence = yield from measure_relevance(values, labels, learned, quartiles)
    clear, weights = evidence > _CLEAR_EVIDENCE, found.std**2 / (found.std**2).sum()
    few = (weights @ evidence) ** 2 < _MIN_TELLING_SHARE * (weights @ evidence**2)
    quiet = evidence[clear & (weights < _QUIET_VARIANCE * weights.mean())].sum()
    return not (clear.any() and (few or quiet > _MAX_QUIET_EVIDENCE * evidence.sum()))


def _have_length_one(values: np.ndarray, rows: float) -> Summing[bool]:
    """As embeddings that were made elsewhere do. Noise would drown a histogram for each column."""
    own = np.isclose(np.linalg.norm(values.astype(float), axis=1), 1, atol=_UNIT_TOLERANCE)
    total = yield Contribution(Kind.MOMENTS, own.sum(keepdims=True, dtype=float), 1, min_noise=1)
    return bool(total.values[0] > max(rows / 2, 3 * total.noise))


def measure_unit_rows(values: np.ndarray, rows: float) -> Summing[Moments]:
    """An encoder's rows have length one. So one sum gives their mean, and their variance too."""
    width, known = values.shape[1], values[~np.isnan(values).any(axis=1)]
    noise = _UNIT_NOISE_ROWS / math.sqrt(width)
    # The count is scaled down by the noise, so that its own noise is one row.
    own = np.append(clip_factors(np.linalg.norm(known, axis=1), 1) @ known, noise * len(known))
    total = yield Contribution(Kind.MOMENTS, own.astype(float), math.hypot(1, noise), noise)
    count = total.values[-1] / noise
    if count < (MIN_SUPPORT if total.noise else 1):
        return Moments(mean=np.zeros(width), std=np.zeros(width), present=np.zeros(width))
    mean = total.values[:-1] / count
    variance = 1 - mean @ mean + width * (total.noise / count) ** 2
    std = math.sqrt(np.clip(variance, _MIN_UNIT_VARIANCE, 1) / width)
    present = min(1.0, count / rows)
    return Moments(mean=mean, std=np.full(width, std), present=np.full(width, present))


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
        listed = ", ".join(map(repr, names[:_MAX_NAMED])) + ", …" * (len(names) > _MAX_NAMED)
        state = state.noting(f"Constant or nearly empty, and so without effect: {listed}.")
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

"""Whether many number columns are a signal, such as an image or a spectrum, and if so its moments.

Otherwise they are a table, which columns.py then describes.
"""

import math

import numpy as np
from scipy.special import ndtri

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind, clip_factors
from dksvd.data.encoding import Encoding
from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, spending
from dksvd.engine.state import Census, State
from dksvd.models.scaler import MIN_SIGNAL_COLUMNS, Moments, likely_scaling
from dksvd.steps import moments
from dksvd.steps.relevance import QUARTILES, measure_relevance

_BATCH_SHARE = 0.25  # of the batch limit. Under --epsilon, more rows outweigh the noise.
_LENGTHS_SHARE, _MOMENTS_SHARE, _RELEVANCE_SHARE = 0.03, 0.7, 0.27  # of the privacy budget
_CLEAR_EVIDENCE = 16  # in χ², which is four standard errors
# In a signal, at least this share of the columns tells the classes apart. Between two digits it is
# a fifth of the pixels or more, and it is a third if all columns matter to a random degree.
_MIN_TELLING_SHARE = 0.15
# Its quiet columns, with under this share of the mean variance, hold at most so much of the χ².
_QUIET_VARIANCE, _MAX_QUIET_EVIDENCE = 0.1, 0.3
_UNIT_TOLERANCE = 0.01  # in a row's length, which allows for half precision
_UNIT_NOISE_ROWS = 2  # the length of the noise in a sum of rows of length one
_MIN_UNIT_VARIANCE = 0.01  # Noise can make the mean seem as long as the rows.


def possible(encoding: Encoding) -> bool:
    columns = encoding.columns
    return encoding.width >= MIN_SIGNAL_COLUMNS and not (columns.texts or columns.pretrained)


def describe_if_signal(site: Site, state: State) -> Summing[State]:
    census, private = state[Census], bool(site.job.epsilon)
    wanted = int(batch_limit(state.encoding.width) * (1 if private else _BATCH_SHARE))
    rate = min(1.0, wanted / census.counts.sum())
    rows = site.rows(state, "learning").sample(rate, state.step)
    values, expected = rows.features(), census.learning.sum() * rate
    if private and (yield from spending(_LENGTHS_SHARE, _have_length_one(values, expected))):
        found = yield from spending(1 - _LENGTHS_SHARE, measure_unit_rows(values, expected))
        return state.having(found)
    found = yield from spending(_MOMENTS_SHARE, moments.measure(values, expected))
    if state.encoding.columns.encoder:
        return state.having(found)
    if likely_scaling(found) == "standard":
        return state
    check = _classes_differ_as_signals(state, values, rows.labels, found)
    return state.having(found) if (yield from spending(_RELEVANCE_SHARE, check)) else state


STAGE = Stage("scaling", describe_if_signal, sums=4)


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

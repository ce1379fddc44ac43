"""Each column's importance and effect, for any model."""

from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from dksvd.aggregation.contribution import Contribution, Kind, clip_factors
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, shared_random
from dksvd.engine.state import Census, State
from dksvd.models.explanation import (
    Effect,
    Explanation,
    column_spans,
    compare_with_typical,
    log_odds,
)
from dksvd.models.predictor import Ensemble, FeatureExtractor
from dksvd.models.quantiles import Quantiles
from dksvd.models.scaler import Moments
from dksvd.steps.calibration import make_ensemble

# Predictions in the whole federation, one for each row and column. A signal's cost far more.
_PREDICTIONS, _SIGNAL_PREDICTIONS, _MAX_ROWS = 30_000, 3000, 2000
_MIN_NOISE = 0.25  # a row's changes have a length of one at most, and most are far shorter
_MAX_EFFECTS, _MAX_CLASSES = 24, 12  # no one reads more curves
_MIN_GAPS = 0.005  # a smaller share of empty cells may be the noise alone
_MIN_TYPICAL_SHARE = 0.5  # of rows with a value; with fewer, the typical cell is empty
_LEVELS, _BACKGROUND_ROWS = np.linspace(0.02, 0.98, 17), 16


def wanted(state: State) -> bool:
    """Learned image features are no columns that a reader would know."""
    return bool(state.encoding.classes) and state.get(FeatureExtractor) is None


def explain(site: Site, state: State) -> Summing[State]:
    """A column's importance is how far the rows' probabilities move when it is made typical."""
    ensemble, typical, table = make_ensemble(site.job, state), _typical(state), state.get(Quantiles)
    # A box that is ticked or left blank has only one value, so only a blank shows what it adds.
    typical[state[Moments].present < _MIN_TYPICAL_SHARE] = np.nan
    explanation = (state.get(Explanation) or Explanation()).replace(
        typical=[None if np.isnan(value) else value for value in typical.tolist()],
        signal=table is None,
    )
    spans = explanation.spans(state.encoding)
    rows = min(_MAX_ROWS, (_PREDICTIONS if table else _SIGNAL_PREDICTIONS) / len(spans))
    rate = rows / state[Census].learning.sum()
    features = site.rows(state, "learning").sample(rate, state.step).features()
    moves = compare_with_typical(ensemble, features, typical, spans, _total_variation).T
    own = clip_factors(np.linalg.norm(moves, axis=1), 1) @ moves
    total = yield Contribution(Kind.IMPORTANCE, own, sensitivity=1, min_noise=_MIN_NOISE)
    means = np.clip(total.values / min(rows, state[Census].learning.sum()), 0, 1)
    means[total.values < total.noise] = 0
    importance = dict(sorted(zip(spans, means.tolist(), strict=True), key=lambda pair: -pair[1]))
    effects: tuple[Effect, ...] = ()
    if table and len(ensemble.bias) <= _MAX_CLASSES:
        effects = tuple(_effects(site, state, ensemble, [*importance][:_MAX_EFFECTS]))
    return state.having(explanation.replace(importance=importance, effects=effects))


STAGE = Stage("explanation", explain, skip=lambda state: state)


def _total_variation(logits: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.abs(softmax(others, axis=-1) - softmax(logits, axis=-1)).sum(axis=-1) / 2


def _typical(state: State) -> np.ndarray:
    typical = state[Moments].mean.astype(float)
    if quantiles := state.get(Quantiles):
        typical[: len(quantiles.values)] = quantiles.at([0.5])[:, 0]
    for span in _category_spans(state):
        typical[span] = np.arange(span.stop - span.start) == typical[span].argmax()
    return typical


def _category_spans(state: State) -> list[slice]:
    numbers = len(state.encoding.columns.numbers)
    return [span for span in column_spans(state.encoding).values() if span.start >= numbers]


def _effects(site: Site, state: State, ensemble: Ensemble, names: list[str]) -> Iterator[Effect]:
    """Partial dependence over made-up rows with independent columns, so it needs no sum."""
    encoding, quantiles, typical = state.encoding, state[Quantiles], _typical(state)
    spans, background = column_spans(encoding), _background(state, shared_random(site.job, state))
    categories = dict(zip(encoding.columns.texts, encoding.categories, strict=True))
    learned = np.flatnonzero(state[Census].learned)
    shown = learned[1:] if len(learned) == 2 else learned
    for name in filter(spans.__contains__, names):
        span, own = spans[name], categories.get(name, ())
        if span.start in encoding.columns.encoded:  # A text or an image has no curve.
            continue
        values = np.zeros(0) if own else np.unique(quantiles.at(_LEVELS)[span.start])
        points = np.eye(len(own)) if own else values[:, None]
        points = np.vstack([points, typical[span] * np.nan, typical[span]])
        rows = np.tile(background, (len(points), 1, 1))
        rows[:, :, span] = points[:, None]
        logits = ensemble.logits(np.vstack([*rows])).reshape(*rows.shape[:2], -1)
        odds = np.column_stack([log_odds(logits, place).mean(axis=1) for place in shown])
        *odds, missing = odds[:-1] - odds[-1]
        labels = [encoding.classes[place] for place in shown]
        has_gaps = state[Moments].present[span.start] < 1 - _MIN_GAPS
        yield Effect(
            column=name,
            values=values.tolist(),
            categories=own,
            log_odds=dict(zip(labels, np.transpose(odds).tolist(), strict=True)),
            missing=dict(zip(labels, missing.tolist(), strict=True)) if has_gaps else {},
        )


def _background(state: State, random: np.random.Generator) -> np.ndarray:
    """A Latin hypercube of each column's distribution."""
    levels = (np.arange(_BACKGROUND_ROWS) + 0.5) / _BACKGROUND_ROWS
    numbers = state[Quantiles].at(levels)
    encoded = np.tile(state[Moments].mean[state.encoding.columns.encoded], (len(levels), 1))
    parts = [random.permuted(numbers, axis=1).T, encoded]
    for span in _category_spans(state):
        below = np.cumsum(state[Moments].mean[span].clip(0))
        drawn = np.searchsorted(below, random.permutation(levels) * below[-1])
        parts.append(np.eye(len(below))[drawn])
    return np.hstack(parts)

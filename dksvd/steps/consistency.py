"""Comparing each site with the others, to find a column or a label that it has miscoded.

A site compares its own counts with the sum less its own share. It tells its owner the details. The
federation learns only which columns look odd at some site, so that no result looks clean.
"""

import math

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind, Sum
from dksvd.aggregation.layout import Layout
from dksvd.engine.rows import Rows, batch_limit
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import Census, State
from dksvd.models.quantiles import Quantiles
from dksvd.models.scaler import Moments, make_scaler

_BATCH_SHARE = 0.25  # of the batch limit
_TAIL_LEVELS = np.array([0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.27, 0.38])
_LEVELS = np.concatenate([_TAIL_LEVELS, [0.5], 1 - _TAIL_LEVELS[::-1]])
_SIGNAL_EDGES = 4.0 ** np.array([-2, -1, 1, 2])  # a row's length over the usual one
_MIN_ROWS = 20  # fewer, here or elsewhere, show nothing reliably
# A column is odd if this share of its rows here have values that are so many times rarer elsewhere.
_MIN_SENTINEL_SHARE, _SENTINEL_FACTOR = 0.04, 10
_MAX_TOTAL_VARIATION = 0.6  # past this it is odd too, as when several sites share a wrong unit
_MIN_ROWS_PER_NOISE = 40  # with fewer elsewhere, the noise flattens their histogram
_MAX_CLASS_SKEW = 0.3  # past this total variation, the classes here may explain a difference
# Two classes are odd if the difference of their means here points against the others' difference,
# by this share of its length and by so many standard errors.
_MIN_REVERSAL, _MIN_STANDARD_ERRORS = 0.4, 4.5
_VOTE = 12  # what a site adds for an odd column, well above the noise
_MAX_NAMED = 10


def compare_sites(site: Site, state: State) -> Summing[State]:
    if site.sites == 1:
        return state
    census, encoding = state[Census], state.encoding
    rate = _BATCH_SHARE * batch_limit(len(state[Moments].mean)) / census.counts.sum()
    rows = site.rows(state, "learning").sample(rate, state.step)
    names = ["the length of a row"]
    if state.get(Quantiles):
        names = [f"column {name!r}" for name in encoding.columns.ordinary_numbers]
    odd_label, alike = False, True
    if encoding.classes:
        odd_label, alike = yield from _compare_classes(site, state, rows)
    odd = yield from _compare_columns(site, state, rows, names, alike)
    if site.job.epsilon:  # its noise would drown the votes
        return state.noting("Under --epsilon, only its owner is told if a site looks miscoded.")

    votes = _VOTE * np.append(odd, odd_label).astype(float)
    total = yield Contribution(Kind.CONSISTENCY, votes, _VOTE * math.sqrt(len(votes)), min_noise=1)
    *columns, label = total.values > _VOTE / 2
    if flagged := [name for name, is_odd in zip(names, columns, strict=True) if is_odd]:
        state = state.noting(
            f"Warning: some site's values are unlike the others' in {_listed(flagged)}. They may "
            "be in another unit, or be a code for missing values. Its owner has been told."
        )
    if label:
        state = state.noting(
            f"Warning: at some site, the classes of the label {encoding.columns.label!r} seem to "
            "be swapped. Its owner has been told."
        )
    return state


STAGE = Stage("comparing sites", compare_sites, sums=3, skip=lambda state: state)


def _compare_classes(site: Site, state: State, rows: Rows) -> Summing[tuple[bool, bool]]:
    """Whether two classes seem swapped here, and whether the classes are mixed as elsewhere."""
    scaler, classes = make_scaler(state[Moments]), np.flatnonzero(state[Census].learned)
    scaled, noise = rows.extracted(scaler), 1 / math.sqrt(scaler.width)
    members = [scaled[rows.labels == label] for label in classes]
    # Counts are scaled down by the noise, so that their own noise is one row too.
    own = np.stack(
        [np.append(part.sum(axis=0, dtype=float), noise * len(part)) for part in members]
    )
    layouts = (Layout(scaler, series="class means"),)
    total = yield Contribution(
        Kind.CLASS_MEANS, own, math.hypot(1, noise), noise, 0.5, layouts=layouts
    )
    counts = np.maximum([own[:, -1], total.values[:, -1] - own[:, -1]], 0) / noise
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    alike = bool(np.abs(shares[0] - shares[1]).sum() / 2 < _MAX_CLASS_SKEW)

    known = np.flatnonzero(counts.min(axis=0) >= _MIN_ROWS / 2)
    if len(known) < 2:
        return False, alike
    here = own[known, :-1] / counts[0, known, None]
    elsewhere = (total.values - own)[known, :-1] / counts[1, known, None]
    agreement, length = _of_differences(here @ elsewhere.T), _of_differences(here @ here.T)
    # Were the others' means all the same, chance and the noise would still set them apart.
    offsets = np.vstack([members[c] - mean for c, mean in zip(known, here, strict=True)])
    variance = (offsets**2).mean() / counts[1, known] + (total.noise / counts[1, known]) ** 2
    chance = np.sqrt(np.maximum(length, 0) * (variance[:, None] + variance))
    excess = -agreement - np.maximum(_MIN_REVERSAL * length, _MIN_STANDARD_ERRORS * chance)
    if swapped := bool(excess.max() > 0):
        pair = classes[known[[*np.unravel_index(excess.argmax(), excess.shape)]]]
        first, second = (state.encoding.classes[label] for label in pair)
        site.tell_owner(
            f"In the label {state.encoding.columns.label!r}, the classes {first} and {second} "
            "differ here in the opposite way to the other sites. Check that they are not swapped."
        )
    return swapped, alike


def _of_differences(products: np.ndarray) -> np.ndarray:
    """From all aᵢ·bⱼ to all (aᵢ − aⱼ)·(bᵢ − bⱼ)."""
    return products.diagonal()[:, None] + products.diagonal() - products - products.T


def _compare_columns(
    site: Site, state: State, rows: Rows, names: list[str], alike: bool
) -> Summing[np.ndarray]:
    """Whether each column's histogram here is unlike the others'."""
    if not names:
        return np.zeros(0, bool)
    values, edges = _values_and_edges(state, rows)
    ordered = np.sort(values.T.astype(float), axis=1)
    # NaN sorts last, so the last bin holds the missing values.
    ends = [[0, *c.searchsorted([*e, np.nan]), len(c)] for c, e in zip(ordered, edges, strict=True)]
    own = np.diff(ends).astype(float)
    total: Sum = yield Contribution(Kind.HISTOGRAMS, own, math.sqrt(len(own)), 1, share=0.5)
    others = np.maximum(total.values - own, 0)
    here, elsewhere = own[:, :-1].sum(axis=1), others[:, :-1].sum(axis=1)
    expected = (others[:, :-1] + total.noise) * (here / np.maximum(elsewhere, 1))[:, None]

    def excess(factor: float) -> np.ndarray:
        return np.maximum(own[:, :-1] - factor * expected, 0).sum(axis=1)

    odd = excess(_SENTINEL_FACTOR) > np.maximum(_MIN_SENTINEL_SHARE * here, _MIN_ROWS / 2)
    by_chance = np.sqrt(here * len(_LEVELS))
    odd |= (excess(1) > np.maximum(_MAX_TOTAL_VARIATION * here, by_chance)) & alike
    odd &= np.minimum(here, elsewhere) >= _MIN_ROWS
    if site.job.epsilon:
        odd &= (total.values - own)[:, :-1].sum(axis=1) >= _MIN_ROWS_PER_NOISE * total.noise
    for column in np.flatnonzero(odd)[:_MAX_NAMED]:
        low, middle, high = np.nanquantile(values[:, column], [0.02, 0.5, 0.98])
        site.tell_owner(
            f"Here, {names[column]} runs from about {low:.4g} to {high:.4g}, with a median "
            f"of {middle:.4g}, which is unlike the other sites. Check its unit, and declare any "
            "code for a missing value with --missing."
        )
    empty = (here < 0.1 * len(values)) & (elsewhere > others[:, -1] + _MIN_ROWS)
    if lacking := [names[column] for column in np.flatnonzero(empty & (len(values) >= _MIN_ROWS))]:
        site.tell_owner(f"Nearly empty here, but not elsewhere: {_listed(lacking)}.")
    return odd


def _values_and_edges(state: State, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """A table's number columns. A signal's columns share a unit, so each row's length serves."""
    features, moments = rows.features(), state[Moments]
    if (quantiles := state.get(Quantiles)) is None:
        usual = math.sqrt((moments.mean**2 + moments.std**2).sum())
        lengths = np.sqrt(np.nansum(np.square(features, dtype=float), axis=1, keepdims=True))
        return lengths, usual * _SIGNAL_EDGES[None]
    # Each quantile gets a narrow bin of its own, which holds any value that many rows share.
    knots = quantiles.at(_LEVELS)
    margin = 1e-4 * np.ptp(quantiles.at([0.1, 0.9]), axis=1, keepdims=True)
    margin = np.where(margin > 0, margin, 1e-4 * np.abs(knots) + 1e-30)
    return features[:, : len(knots)], np.sort(np.hstack([knots - margin, knots + margin]), axis=1)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + ", …" * (len(names) > _MAX_NAMED)

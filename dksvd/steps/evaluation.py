"""The last step: the federation's figures on rows that took no part in training."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.engine.rows import Rows
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, spending
from dksvd.engine.state import State
from dksvd.models.metrics import Evaluation, figures
from dksvd.models.scores import Bins, Scored, count_on_ladder, scored
from dksvd.models.tally import Tally
from dksvd.steps.calibration import make_ensemble

Part = tuple[Scored, int]
"""Scored rows, and the number of further rows whose class is unknown."""
Found = tuple[Evaluation | None, list[str]]
"""The figures, and notes on those that are withheld."""

MIN_SITE_ROWS = 50  # figures on fewer would say little, and too much about each row
# Shares of the budget. Rough bins and rough sizes cost the figures little.
_BINS_SHARE, _PARTS_SHARE, _SIZES_SHARE = 0.15, 0.4, 0.05
_MAX_PART_CELLS = 2**23  # in the confusion matrices of all sites or folds together
_MAX_UNSUPPORTED_SHARE = 0.02  # leaving out more of the rows would bend the figures


def score(rows: Rows, logits: Callable[[np.ndarray], np.ndarray]) -> Scored:
    return scored((block.labels, logits(block.features())) for block in rows.blocks())


def sum_figures(
    site: Site, classes: tuple[str, ...], parts: Sequence[Part], untrusted: bool = False
) -> Summing[list[Evaluation | None]]:
    """The figures of each part. No row or group may be in two. It spends a step's budget."""
    bins, share = [Bins.exact()] * len(parts), 1.0
    if untrusted and site.job.protected and not site.job.epsilon:
        parts = yield from _supported(site, len(classes), parts)
    if site.job.protected:
        own = np.array([count_on_ladder(rows) for rows, _ in parts])
        found = yield Contribution(Kind.EVALUATION, own, 1, min_noise=1, share=_BINS_SHARE)
        bins = [Bins.fitted(counts, found.noise, len(classes)) for counts in found.values]
        share -= _BINS_SHARE
    tallies = [Tally(len(classes), own_bins) for own_bins in bins]
    vectors = [tally.vector(*part) for tally, part in zip(tallies, parts, strict=True)]
    total = yield Contribution(
        Kind.EVALUATION, np.concatenate(vectors), tallies[0].sensitivity, min_noise=1, share=share
    )
    sums = np.split(total.values.astype(float), np.cumsum(list(map(len, vectors)))[:-1])
    return [
        figures(classes, tally.summary(values, total.noise))
        for tally, values in zip(tallies, sums, strict=True)
    ]


def _supported(site: Site, classes: int, parts: Sequence[Part]) -> Summing[list[Part]]:
    """Without the rows of a prediction that only a few rows get, whose classes it would show."""
    own = np.array([np.bincount(rows.predicted, minlength=classes) for rows, _ in parts], float)
    total, kept = (yield Contribution(Kind.EVALUATION, own, 1, min_noise=1)), []
    supported = site.job.safeguards.supported(total)
    for (rows, unknown), counts, enough in zip(parts, total.values, supported, strict=True):
        chance = 3 * total.noise * math.sqrt((~enough).sum())
        few = counts[~enough].sum() <= _MAX_UNSUPPORTED_SHARE * counts.sum() + chance
        kept.append((rows.take(enough[rows.predicted] & few), unknown * few))
    return kept


def sum_with_folds(site: Site, classes: tuple[str, ...], folds: list[Scored]) -> Summing[Found]:
    whole = sum_figures(site, classes, [(Scored.joined(folds), 0)])
    (found,) = yield from spending(1 - _PARTS_SHARE, whole)
    if found is None or len(folds) * len(classes) ** 2 > _MAX_PART_CELLS:
        return found, []
    each = yield from spending(_PARTS_SHARE, sum_figures(site, classes, [(f, 0) for f in folds]))
    shown = {str(number): own for number, own in enumerate(each, 1) if own}
    note = f"Only {len(shown)} of the {len(folds)} folds had enough rows for figures of their own."
    return found.replace(folds=shown), [note] * (len(shown) < len(folds))


def sum_with_sites(
    site: Site, classes: tuple[str, ...], rows: Scored, unknown: int = 0, untrusted: bool = False
) -> Summing[Found]:
    """Also the figures of each site that agrees to it and has enough rows, by a noisy count."""
    whole = sum_figures(site, classes, [(rows, unknown)], untrusted)
    (found,) = yield from spending(1 - _PARTS_SHARE - _SIZES_SHARE, whole)
    names = np.array(site.names)
    if found is None or len(names) < 2 or len(names) * len(classes) ** 2 > _MAX_PART_CELLS:
        return found, []
    here = (names == site.name) & (site.shares_figures or site.job.leave_site_out)
    own = here * float(len(rows.labels))
    sizes = yield Contribution(Kind.EVALUATION, own, 1, min_noise=1, share=_SIZES_SHARE)
    shown = sizes.values >= MIN_SITE_ROWS + 3 * sizes.noise
    if (~shown).sum() == 1 and not site.job.leave_site_out:
        # A lone site's figures would follow from all the others, so the smallest keeps it company.
        shown[np.where(shown, sizes.values, np.inf).argmin()] = False
    parts = [(rows, unknown) if mine else (rows.take(slice(0)), 0) for mine in here[shown]]
    each = []
    if parts:
        each = yield from spending(_PARTS_SHARE, sum_figures(site, classes, parts, untrusted))
    sites = {str(name): own for name, own in zip(names[shown], each, strict=True) if own}
    note = (
        f"There are no figures for {', '.join(n for n in site.names if n not in sites)} alone. A "
        f"site needs about {MIN_SITE_ROWS + 3 * sizes.noise:.0f} rows, and more against much noise."
    )
    if not site.job.leave_site_out:
        note += " Its policy must have share_figures = true, and no site is withheld alone."
    return found.replace(sites=sites), [note] * (len(sites) < len(names))


def evaluate(site: Site, state: State) -> Summing[State]:
    if not state.encoding.classes:
        return state
    rows = score(site.rows(state, "test"), make_ensemble(site.job, state).logits)
    unknown = site.unknown_test_rows(state)
    (found,) = yield from sum_figures(site, state.encoding.classes, [(rows, unknown)])
    if unknown:
        site.tell_owner(f"{unknown:,} test rows here are of no known class, and count as errors.")
    if found:
        return state.having(found)
    if site.job.test_share == 0:
        return state
    return state.noting(
        "There are too few test rows for figures: use --folds, or `dksvd evaluate`."
    )


def skipped(state: State) -> State:
    return state.noting("A site left during the evaluation, so there are no figures.")


STAGE = Stage("evaluation", evaluate, sums=2, skip=skipped)

"""The last step: the federation's figures on rows that took no part in training."""

from collections.abc import Callable, Sequence

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.engine.rows import Rows
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.models.metrics import Evaluation, figures
from dksvd.models.scores import Bins, Scored, count_on_ladder, scored
from dksvd.models.tally import Tally
from dksvd.steps.calibration import make_ensemble

_BINS_SHARE = 0.15  # of the budget. Rough bins cost the figures little.


def score(rows: Rows, logits: Callable[[np.ndarray], np.ndarray]) -> Scored:
    return scored((block.labels, logits(block.features())) for block in rows.blocks())


def sum_figures(
    site: Site, classes: tuple[str, ...], parts: Sequence[tuple[Scored, int]]
) -> Summing[list[Evaluation | None]]:
    """The figures of each part, from its scored rows and its number of rows of unknown classes.

    No row or group may be in two parts. It spends a step's budget.
    """
    bins, share = [Bins.exact()] * len(parts), 1.0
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
    return state.noting("There are too few test rows for figures: use `dksvd evaluate`.")


def skipped(state: State) -> State:
    return state.noting("A site left during the evaluation, so there are no figures.")


STAGE = Stage("evaluation", evaluate, sums=2, skip=skipped)

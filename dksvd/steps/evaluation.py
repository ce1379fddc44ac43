"""The last step: the federation's figures on rows that took no part in training."""

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.engine.job import Job
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.models.metrics import Tally


def own_tally(site: Site, state: State, bins: int) -> Tally:
    assert state.classifier is not None
    classifier, tally = state.classifier, Tally(state.encoding.classes, bins)
    for block in site.rows(state, "test").blocks():
        tally.add(block.labels, classifier.logits(block.scaled(classifier.scaler)))
    tally.add_unknown(site.unknown_test_rows(state))
    return tally


def evaluate(site: Site, state: State) -> Summing[State]:
    assert state.census is not None
    if not state.encoding.classes:
        return state
    # Each bin of the ROC curve gets noise, so few rows get few bins.
    rows = state.census.counts.sum() * state.census.test_share
    bins = int(np.clip(rows / 10, 10, 256)) if site.job.protected else 4096
    tally = own_tally(site, state, bins)
    total = yield Contribution(Kind.EVALUATION, tally.counts, Tally.BOUND, min_noise=1)
    tally.counts = total.values
    if unknown := site.unknown_test_rows(state):
        site.tell_owner(f"{unknown:,} test rows here are of no known class, and count as errors.")
    figures = tally.evaluation(total.noise)
    if figures is None and site.job.test_share != 0:
        return state.noting("There are too few test rows for figures: use `dksvd evaluate`.")
    return state.replace(evaluation=figures)


def _skipped(job: Job, state: State) -> State:
    return state.noting("A site left during the evaluation, so there are no figures.")


STAGE = Stage("evaluation", evaluate, skip=_skipped)

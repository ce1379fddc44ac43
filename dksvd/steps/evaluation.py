"""The last step: the federation's figures on rows that took no part in training."""

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import Census, State
from dksvd.models.metrics import Tally
from dksvd.steps.calibration import make_ensemble

# Each bin of the ROC curve gets noise, so few rows get few bins.
_ROWS_PER_BIN, _NOISY_BINS, _EXACT_BINS = 10, (10, 256), 4096


def evaluate(site: Site, state: State) -> Summing[State]:
    if not state.encoding.classes:
        return state
    census, ensemble = state[Census], make_ensemble(site.job, state)
    rows = census.counts.sum() * census.test_share
    bins = int(np.clip(rows / _ROWS_PER_BIN, *_NOISY_BINS)) if census.noise else _EXACT_BINS
    tally, unknown = Tally(state.encoding.classes, bins), site.unknown_test_rows(state)
    for block in site.rows(state, "test").blocks():
        tally.add(block.labels, ensemble.logits(block.features()))
    tally.add_unknown(unknown)
    total = yield Contribution(Kind.EVALUATION, tally.counts, Tally.SENSITIVITY, min_noise=1)
    tally.counts = total.values
    if unknown:
        site.tell_owner(f"{unknown:,} test rows here are of no known class, and count as errors.")
    if figures := tally.evaluation(total.noise):
        return state.having(figures)
    if site.job.test_share == 0:
        return state
    return state.noting("There are too few test rows for figures: use `dksvd evaluate`.")


def _skipped(state: State) -> State:
    return state.noting("A site left during the evaluation, so there are no figures.")


STAGE = Stage("evaluation", evaluate, skip=_skipped)

"""Stopping the refinement once the validation rows say that it does harm.

The loss wanders while the rate is high, and a few rows measure it badly. So only a clear rise
stops a run, which then goes back to its best dictionaries.
"""

import math

from dksvd.classifier import Classifier
from dksvd.methods.calibration import validation_loss
from dksvd.records import Record
from dksvd.training.site import Site
from dksvd.training.stage import Summing
from dksvd.training.state import State

_ROW_DOUBT = 0.5  # about the spread of one row's change in loss between two looks


class Snapshot(Record):
    """The dictionaries with the least validation loss so far."""

    classifier: Classifier
    steps: int
    loss: float


def look(
    site: Site, state: State, steps: int, best: Snapshot | None
) -> Summing[tuple[Snapshot, bool]]:
    """The best snapshot, counting the dictionaries after so many steps; and whether to stop."""
    assert state.classifier is not None and state.census is not None
    loss, noise = yield from validation_loss(site, state)
    if best is None or loss < best.loss:
        return Snapshot(classifier=state.classifier, steps=steps, loss=loss), False
    rows = state.census.counts.sum() * state.census.validation_share
    doubt = math.sqrt(rows * _ROW_DOUBT**2 + 2 * noise**2)
    return best, loss - best.loss > 2 * doubt

"""How far a run has come, for whoever shows it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dksvd.base.records import Record

if TYPE_CHECKING:
    from dksvd.engine.trainer import Trainer


class Progress(Record):
    stage: str  # empty once the run has finished
    step: int
    steps: int  # planned so far; it grows as set-up sizes the run
    exchanges: int  # in sequence, for all planned steps


OnProgress = Callable[[Progress], None]


def progress_of(trainer: "Trainer") -> Progress:
    plan = trainer.aggregator.plan
    rounds = len(plan.gossip) or 2 * plan.depth()
    return Progress(
        stage="" if trainer.finished else trainer.stage.name,
        step=trainer.state.step,
        steps=sum(stage.repeats for stage in trainer.stages),
        exchanges=rounds * sum(stage.repeats * stage.sums for stage in trainer.stages),
    )

"""How far a run has come, for whoever shows it."""

from collections.abc import Callable

from dksvd.base.records import Record


class Progress(Record):
    stage: str  # empty once the run has finished
    step: int
    steps: int  # planned so far; it grows as set-up sizes the run
    exchanges: int  # in sequence, for all planned steps


OnProgress = Callable[[Progress], None]

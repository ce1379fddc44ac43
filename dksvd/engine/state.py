"""What all sites share between steps. It is plain data, so it is also the checkpoint."""

from typing import Generic, Self, TypeVar

from dksvd.base.records import Array, Record
from dksvd.data.encoding import Encoding
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.metrics import Evaluation
from dksvd.models.patches import PatchFeatures
from dksvd.models.scaler import Moments

MemoryT = TypeVar("MemoryT")


class Census(Record):
    counts: Array  # rows of each class; without labels, all rows as one class
    noise: float
    test_share: float
    validation_share: float
    group_slots: int = 1  # with --group, a row is in one sum of so many, and counts are as small
    many_copies: bool = False  # whether many rows are equal, as in a table of few categories

    @property
    def learning(self) -> Array:
        """Rows of each class that are not test rows, as expected from the share."""
        return self.counts * (1 - self.test_share)

    @property
    def training(self) -> Array:
        """Rows of each class that are not held out, as expected from the shares."""
        return self.counts * (1 - self.test_share - self.validation_share)


class State(Record, Generic[MemoryT]):
    step: int = 0  # steps done in the whole run
    stage: int = 0
    iteration: int = 0  # steps done in this stage
    spent: float = 0.0  # share of the privacy budget

    encoding: Encoding
    census: Census | None = None
    patches: PatchFeatures | None = None
    moments: Moments | None = None
    classifier: DictionaryClassifier | None = None
    memory: MemoryT | None = None  # the method's own
    evaluation: Evaluation | None = None

    curves: dict[str, tuple[float, ...]] = {}
    notes: tuple[str, ...] = ()  # for the user: what was chosen, and what was left out

    def noting(self, *notes: str) -> Self:
        return self.replace(notes=(*self.notes, *notes))

    def charting(self, curve: str, value: float) -> Self:
        return self.replace(
            curves=self.curves | {curve: (*self.curves.get(curve, ()), float(value))}
        )

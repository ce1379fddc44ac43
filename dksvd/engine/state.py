"""What all sites share between steps. It is plain data, so it is also the checkpoint."""

from typing import Any, Self, TypeVar

import numpy as np

from dksvd.base.records import Array, Record, Tagged
from dksvd.data.encoding import Encoding

Result = TypeVar("Result", bound=Tagged)


class Census(Tagged):
    counts: Array  # the rows of each class; without labels, all rows are one class
    learned: Array  # whether each class has enough rows to learn from
    noise: float
    test_share: float
    validation_share: float
    group_slots: int = 1  # with --group, a row is in one sum of so many, and counts are as small
    many_copies: bool = False  # whether many rows are equal, as in a table of few categories

    @property
    def learning(self) -> np.ndarray:
        """The rows of each class that are not test rows, as expected from the share."""
        return self.counts * (1 - self.test_share)

    @property
    def training(self) -> np.ndarray:
        """The rows of each class that are not held out, as expected from the shares."""
        return self.counts * (1 - self.test_share - self.validation_share)

    @property
    def log_shares(self) -> np.ndarray:
        """The logarithm of each class's rows over those of the largest class."""
        counts = np.maximum(self.counts, 1)
        return np.log(counts / counts.max())


class State(Record):
    step: int = 0  # steps done in the whole run
    stage: int = 0
    iteration: int = 0  # steps done in this stage
    spent: float = 0.0  # the share of the privacy budget

    encoding: Encoding
    results: tuple[Tagged, ...] = ()  # what the steps have found so far, one record of each type
    curves: dict[str, tuple[float, ...]] = {}
    notes: tuple[str, ...] = ()  # for the user: what was chosen, and what was left out
    details: tuple[str, ...] = ()  # those of the notes that are in the method's terms

    def __getitem__(self, kind: type[Result]) -> Result:
        """The result of this type, as in state[Census]. An earlier step must have found it."""
        if (result := self.get(kind)) is None:
            raise LookupError(f"no step has found a {kind.__name__} yet")
        return result

    def get(self, kind: type[Result]) -> Result | None:
        return next(iter(self.all(kind)), None)

    def all(self, kind: type[Result]) -> list[Result]:
        """The results of this type or a subclass, in the order that they were first found."""
        # Planning asks this very often, and pydantic makes isinstance several times slower.
        found: list[Any] = [result for result in self.results if kind in type(result).__mro__]
        return found

    def having(self, *results: Tagged) -> Self:
        """With these results, each in place of any earlier one of its type."""
        by_type = {type(result): result for result in (*self.results, *results)}
        return self.replace(results=tuple(by_type.values()))

    def noting(self, *notes: str) -> Self:
        return self.replace(notes=(*self.notes, *notes))

    def detailing(self, note: str) -> Self:
        """With a note that the commands print only under --verbose."""
        return self.noting(note).replace(details=(*self.details, note))

    def charting(self, curve: str, value: float) -> Self:
        """With one more point on a learning curve."""
        points = (*self.curves.get(curve, ()), float(value))
        return self.replace(curves=self.curves | {curve: points})

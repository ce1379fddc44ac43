"""Noticing new rows that are unlike the training rows, since a model still answers for them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from pydantic import model_validator

from dksvd.base.records import Array, Record, require_shapes
from dksvd.data.encoding import UNKNOWN, EncodedTable
from dksvd.models.quantiles import Quantiles
from dksvd.models.scaler import Moments
from dksvd.sparse.threads import map_blocks

_TAIL, _MARGIN = 0.002, 0.1  # a range leaves out each tail, and then grows by a share of its width
_STANDARD_DEVIATIONS = 6  # for a signal, which has no quantiles
_MIN_SHARE, MIN_ROWS = 0.05, 3  # of the new rows, for "many"
_HIDDEN_BINS = 6  # three at each end of a column
_MAX_NAMED = 10
_BLOCK_VALUES = 2**18


class DriftWarning(UserWarning):
    """Many values lie outside the training range, or are categories that the model has not seen."""


class Ranges(Record):
    """Where nearly all training values of each number column lay."""

    low: Array
    high: Array
    hidden: Array  # the share of the training values that may lie outside, unseen in the noise

    @staticmethod
    def of(moments: Moments, quantiles: Quantiles | None) -> "Ranges":
        if quantiles is None:
            margin = _STANDARD_DEVIATIONS * moments.std
            return Ranges(low=moments.mean - margin, high=moments.mean + margin, hidden=0 * margin)
        low, high = quantiles.at([_TAIL, 1 - _TAIL]).T
        margin = _MARGIN * (high - low) + 1e-6 * np.abs(high)  # the second term allows for float32
        hidden = np.minimum(_HIDDEN_BINS * quantiles.resolution, 1)
        return Ranges(low=low - margin, high=high + margin, hidden=hidden)

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        require_shapes(*((own, (self.low.size,)) for own in (self.low, self.high, self.hidden)))
        return self


@dataclass
class Drift:
    """Counts of rows by column."""

    rows: int = 0
    outside: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)
    hidden: dict[str, float] = field(default_factory=dict)  # as in Ranges

    def add(
        self,
        encoded: EncodedTable,
        without_codes: Callable[[np.ndarray], np.ndarray],
        ranges: Ranges | None,
    ) -> Self:
        encoding, names = encoded.encoding, encoded.encoding.columns.numbers
        self.rows += len(encoded.table)
        for name, known, places in zip(
            encoding.columns.texts, encoding.categories, encoded.places, strict=True
        ):
            self.unseen += Counter({name: int((places == UNKNOWN).sum()) if known else 0})
        if ranges:

            def outside(part: slice) -> np.ndarray:
                values = without_codes(encoded.numbers(part))
                return ((values < ranges.low) | (values > ranges.high)).sum(axis=0)

            parts = map_blocks(outside, len(encoded.table), max(1, _BLOCK_VALUES // encoding.width))
            counts = sum(parts, np.zeros(len(names), int))
            self.outside.update({names[at]: int(counts[at]) for at in np.flatnonzero(counts)})
            self.hidden = dict(zip(names, ranges.hidden.tolist(), strict=True))
        return self

    def many(self, counts: Counter[str]) -> dict[str, int]:
        return {
            name: rows
            for name, rows in counts.most_common()
            if rows >= max(MIN_ROWS, (_MIN_SHARE + self.hidden.get(name, 0)) * self.rows)
        }

    def counts(self) -> dict[str, dict[str, int]]:
        return {"unseen": self.unseen, "outside_range": self.many(self.outside)}

    def lines(self, only_many: bool = False) -> list[str]:
        unseen = self.many(self.unseen) if only_many else self.unseen
        return [
            f"{rows / self.rows:.0%} of the rows have a value in {name!r} that is outside the "
            "training range. Check its unit and its codes for missing values."
            for name, rows in [*self.many(self.outside).items()][:_MAX_NAMED]
        ] + [
            f"{rows:,} of {self.rows:,} rows have a value in {name!r} that is new to the model, "
            "and so counts as missing."
            for name, rows in unseen.items()
        ]

"""All that a site's replies may tell about its rows, outside the noisy sums.

Nothing here takes a job. So no choice of options can make a refusal depend on a particular value.
"""

from enum import IntEnum
from functools import cached_property
from typing import Literal

import numpy as np

from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.limits import MAX_CATEGORIES, MAX_CLASSES
from dksvd.data.columns import column_names, column_texts, find_column, numbered_columns
from dksvd.data.sampling import strided, thinning_for
from dksvd.data.table import FLAG, Table, are_flags, value_key

HANDFUL, FEW_VALUES = 5, 20
# Among many values, some are common if those with this share of the rows add up to so much.
_COMMON_SHARE, _MIN_COMMON_TOTAL, _MIN_COMMON_ROWS = 0.01, 0.1, 5
_MIN_EXPECTED_REPEATS = 10  # measurements would then have none by a chance of 1 in 20,000
_HEAD_ROWS = 1000  # most columns show within them that they are no record numbers


class Variety(IntEnum):
    """Roughly how many distinct values a column has at a site."""

    HANDFUL = 0  # too few to be the names of people
    FEW = 1  # up to FEW_VALUES
    CATEGORIES = 2  # more, but few enough to be categories
    CLASSES = 3  # more again, but few enough to be classes
    UNIQUE = 4  # names, record numbers or measurements


class Schema:
    """Each column's name, kind and variety. A variety is worked out when it is first needed."""

    def __init__(self, table: Table) -> None:
        self._table, self.thinning = strided(table), thinning_for(len(table))
        self._varieties: dict[str, Variety] = {}
        self.image_shape, self.numbered = table.image_shape, numbered_columns(table)
        self.encoder = table.encoder if table.features_of(column_names(table)) else None
        self.label_slot = table.label  # the name that an array's labels have, or would have
        self.own_label = table.label if table.label in table.texts else None

    @cached_property
    def kinds(self) -> dict[str, Literal["number", "text", "mixed", "empty"]]:
        table = self._table
        empty = {
            table.number_names[place]
            for place in np.flatnonzero(np.isnan(table.numbers[:1]).any(axis=0))
            if np.isnan(table.numbers[:, place]).all()
        }
        return {
            name: ("mixed" if name in table.faults else "text")
            if name in table.texts
            else ("empty" if name in empty else "number")
            for name in column_names(table)
        }

    @cached_property
    def units(self) -> dict[str, str]:
        """Which columns hold dates, percentages, money, or words for yes and no."""
        flags = [name for name, texts in self._table.texts.items() if are_flags(texts.values)]
        own = {name: unit for name, unit in self._table.units.items() if name in self.kinds}
        return own | dict.fromkeys(flags, FLAG)

    def find(self, wanted: str) -> str | None:
        return find_column(self._table, wanted)

    def need(self, wanted: str, option: str) -> str:
        if (found := self.find(wanted)) is None:
            raise Refusal(f"the data has no column {wanted!r}, which {option} names")
        return found

    def variety(self, name: str) -> Variety:
        if name not in self._varieties:
            texts = column_texts(self._table, name)
            counts = np.bincount(texts.codes[texts.codes >= 0])
            # Counting stops well past the largest limit.
            held, rows = np.flatnonzero(counts)[: 100 * MAX_CLASSES], int(counts.sum())
            distinct = len({value_key(texts.values[code]) for code in held})
            limits = (
                HANDFUL,
                FEW_VALUES,
                min(MAX_CATEGORIES, rows / 2),
                min(MAX_CLASSES, 0.9 * rows),
            )
            fitting = (n for n, limit in enumerate(limits) if distinct <= limit)
            self._varieties[name] = Variety(next(fitting, Variety.UNIQUE))
        return self._varieties[name]

    def has_common_values(self, name: str) -> bool:
        """As diagnosis codes have, and names do not."""
        codes = column_texts(self._table, name).codes
        counts = np.bincount(codes[codes >= 0])
        common = counts >= max(_MIN_COMMON_ROWS, _COMMON_SHARE * counts.sum())
        return common.sum() > 1 and counts[common].sum() >= _MIN_COMMON_TOTAL * counts.sum()

    @cached_property
    def record_numbers(self) -> set[str]:
        """Columns of integers that never repeat, where measurements so close together would."""
        table = self._table
        if self.label_slot and self.numbered:  # an array holds only features
            return set()
        head = np.sort(table.numbers[:_HEAD_ROWS], axis=0)
        possible = ~((head[1:] == head[:-1]) | (head[1:] % 1 > 0)).any(axis=0)
        found = set()
        for place in np.flatnonzero(possible):
            values = table.numbers[:, place]
            gaps = np.diff(np.sort(values[~np.isnan(values)]).astype(float))
            if len(gaps) and gaps.all() and not (gaps % 1).any():
                # Of values that fall at random, about one in three times the median gap repeats.
                repeats = len(gaps) / (3 * np.median(gaps))
                found |= {table.number_names[place]} if repeats > _MIN_EXPECTED_REPEATS else set()
        return found - table.units.keys()

    def private_cause(self, name: str) -> DksvdError | None:
        """Why a column is mixed. It quotes a value, so it may only be the cause of a Refusal."""
        return DksvdError(self._table.faults[name]) if name in self._table.faults else None

"""From a table's columns to the federation's numbers and classes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dksvd.data.columns import Columns, column_names, column_texts, renamed
from dksvd.data.table import Table, Texts, is_number, name_key, value_key
from dksvd.errors import DksvdError
from dksvd.records import Record

MISSING, UNKNOWN = -1, -2
"""In place of a class or category: the cell is empty, or holds a value that is not listed."""


class Encoding(Record):
    columns: Columns
    categories: tuple[tuple[str, ...], ...] = ()  # for each of agreed.texts
    classes: tuple[str, ...] = ()
    label_map: dict[str, str] = {}

    @cached_property
    def width(self) -> int:
        """The numbers, then one column for each category."""
        return len(self.columns.numbers) + sum(map(len, self.categories))

    def labels(self, table: Table, column: str, missing: Sequence[str] = ()) -> np.ndarray:
        return _places(renamed(column_texts(table, column), self.label_map), self.classes, missing)


def _places(texts: Texts, listed: Sequence[str], missing: Sequence[str] = ()) -> np.ndarray:
    place = dict.fromkeys(missing, MISSING) | {value_key(v): n for n, v in enumerate(listed)}
    places = [*(place.get(value_key(value), UNKNOWN) for value in texts.values), MISSING]
    return np.array(places, np.int32)[texts.codes]


class EncodedTable:
    """A table seen through an encoding. Rows are converted on request: no second copy is kept."""

    def __init__(self, table: Table, encoding: Encoding) -> None:
        self.table, self.encoding = table, encoding
        agreed = encoding.columns
        self._order: np.ndarray | None = None
        self.places: list[np.ndarray] = []  # for each text column
        if agreed.image_shape and table.image_shape not in (None, agreed.image_shape):
            raise DksvdError(
                f"{table.source} has images of shape {table.image_shape}, "
                f"but the model takes {agreed.image_shape}"
            )
        if table.number_names != agreed.numbers:
            self._order = self._find_numbers()
        own = {name_key(name): name for name in column_names(table)} if agreed.texts else {}
        for name, categories in zip(agreed.texts, encoding.categories, strict=True):
            if name_key(name) not in own:
                raise self._lacks(name)
            self.places.append(_places(column_texts(table, own[name_key(name)]), categories))

    def _find_numbers(self) -> np.ndarray:
        place = {name_key(name): number for number, name in enumerate(self.table.number_names)}
        for name in self.encoding.columns.numbers:
            if name_key(name) not in place:
                raise self._lacks(name)
        return np.array([place[name_key(name)] for name in self.encoding.columns.numbers], int)

    def _lacks(self, name: str) -> DksvdError:
        table = self.table
        for own, texts in table.texts.items():
            if name_key(own) == name_key(name):
                word = next((v for v in texts.values if not is_number(value_key(v))), "text")
                worded = f"{table.source}: column {own!r} holds {word[:40]!r}, which is no number"
                return DksvdError(table.faults.get(own, worded))
        return DksvdError(f"{table.source} has no column {name!r}, which the model needs")

    def matrix(self, rows: np.ndarray | slice) -> np.ndarray:
        """(rows, width), NaN where missing or unknown. Float64 only if the source needs it.

        The result may be a view of the table, so it must not be changed.
        """
        numbers = self.table.numbers[rows]
        if self._order is not None:
            numbers = numbers.take(self._order, axis=1)
        numbers = numbers.astype(np.result_type(numbers, np.float32), copy=False)
        spread = [numbers]
        for places, categories in zip(self.places, self.encoding.categories, strict=True):
            place = places[rows, None]
            flags = np.where(place < 0, np.nan, place == np.arange(len(categories)))
            spread.append(flags.astype(numbers.dtype))
        return np.hstack(spread) if self.places else numbers

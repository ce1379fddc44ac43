"""From a table's columns to the federation's numbers and classes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
from pydantic import ValidationInfo, field_validator

from dksvd.base.errors import DksvdError
from dksvd.base.records import Record
from dksvd.data.columns import Columns, category_texts, column_names, column_texts, renamed
from dksvd.data.spellings import tidy
from dksvd.data.table import (
    FLAG,
    MISSING_WORDS,
    TRUTH,
    Table,
    Texts,
    are_flags,
    comparable,
    counterparts,
    described,
    is_number,
    value_key,
)

MISSING, UNKNOWN = -1, -2
"""In place of a class or category: the cell is empty, or holds a value that is not listed."""

OTHER = "(other)"
"""The last category of a varied column. It stands for all values too rare to be named."""

_MAX_LISTED = 60
_IDENTIFIER = "left out, as it has many values and no common ones, like a name"
_RECORD_NUMBER = "left out as record numbers, whose integers never repeat (--keep uses them)"
_UNNAMED = "left out, as too few rows share any one value for it to be named (--levels names them)"


class Encoding(Record):
    columns: Columns
    categories: tuple[tuple[str, ...], ...] = ()  # for each of agreed.texts
    classes: tuple[str, ...] = ()
    label_map: dict[str, str] = {}

    @cached_property
    def width(self) -> int:
        """The numbers, then one column for each category."""
        return len(self.columns.numbers) + sum(map(len, self.categories))

    def column_notes(self) -> dict[str, str]:
        """Each column's kind, or why it is left out."""
        columns = self.columns
        notes = {
            name: described(columns.units.get(name, "")).removeprefix("plain ")
            for name in columns.ordinary_numbers
        }
        if encoder := columns.encoder:
            notes[encoder.column] = f"read with {encoder}" if encoder.sha256 else str(encoder)
        for place, name in enumerate(columns.texts):
            unnamed = self.categories and not self.categories[place]
            notes[name] = _UNNAMED if unnamed else "categories"
        return (
            notes
            | dict.fromkeys(columns.identifiers, _IDENTIFIER)
            | dict.fromkeys(columns.record_numbers, _RECORD_NUMBER)
            | dict.fromkeys(columns.empty, "left out, as it is empty at every site")
        )

    def column_lines(self) -> list[str]:
        """The same in sentences, with the columns of one kind together."""
        by_note = defaultdict(list)
        for name, note in self.column_notes().items():
            by_note[note].append(repr(name))
        lines = []
        for note, names in by_note.items():
            # Every column that is left out is named, however many there are.
            many = len(names) > _MAX_LISTED and not note.startswith("left out")
            listed = f"{len(names):,} columns" if many else ", ".join(names)
            lines.append(f"{note[0].upper()}{note[1:]}: {listed}.")
        return lines

    def labels(self, table: Table, column: str, missing: Sequence[str] = ()) -> np.ndarray:
        texts = renamed(_cells(table, column, self.classes), self.label_map)
        return _places(texts, self.classes, missing, flags=True)

    @field_validator("categories", "classes")
    @classmethod
    def _merge_flags(cls, names: Any, info: ValidationInfo) -> Any:
        """Sites may write yes and no in different ways. One spelling of each is kept."""
        if (columns := info.data.get("columns")) is None:
            return names

        def merged(column: str | None, values: tuple[str, ...]) -> tuple[str, ...]:
            if columns.units.get(column) != FLAG or not are_flags(values):
                return values
            first = {TRUTH[value_key(value)]: value for value in reversed(values)}
            return tuple(value for value in values if value in first.values())

        if info.field_name == "classes":
            return merged(columns.label, names)
        return tuple(map(merged, chain(columns.texts, repeat(None)), names))


def _cells(table: Table, column: str, listed: Sequence[str]) -> Texts:
    """If training took a word such as NA for a real value, it is one here too."""
    keys = set(map(value_key, listed))
    texts = (category_texts if len(keys) < len(listed) else column_texts)(table, column)
    real = MISSING_WORDS & keys
    if not real or column not in table.written:
        return texts
    cells = table.written[column]
    cells = cells.only([value_key(value) in real for value in cells.values])
    codes = np.where(cells.codes < 0, texts.codes, cells.codes + len(texts.values))
    return Texts(codes, texts.values + cells.values)


def _places(
    texts: Texts, listed: Sequence[str], missing: Sequence[str] = (), flags: bool = False
) -> np.ndarray:
    """A value matches in any spelling, unless the list itself tells its spellings apart."""
    keys, exact = Counter(map(value_key, listed)), {v: n for n, v in enumerate(listed)}
    place = dict.fromkeys(missing, MISSING)
    place |= {value_key(v): n for v, n in exact.items() if keys[value_key(v)] == 1}
    if flags and are_flags(listed):
        by_truth = {TRUTH[value_key(value)]: n for n, value in enumerate(listed)}
        place = {key: by_truth.get(truth, UNKNOWN) for key, truth in TRUTH.items()} | place
    other = exact.get(OTHER, UNKNOWN)
    places = [exact.get(tidy(value), place.get(value_key(value), other)) for value in texts.values]
    return np.array([*places, MISSING], np.int32)[texts.codes]


class EncodedTable:
    """A table seen through an encoding. Rows are converted on request: no second copy is kept."""

    def __init__(self, table: Table, encoding: Encoding) -> None:
        self.table, self.encoding = table, encoding
        agreed = encoding.columns
        if agreed.image_shape and table.image_shape not in (None, agreed.image_shape):
            raise DksvdError(
                f"{table.source} has images of shape {table.image_shape}, "
                f"but the model takes {agreed.image_shape}"
            )
        self._order: np.ndarray | None = None
        self._flags: dict[int, Texts] = {}  # number columns that this table writes as yes and no
        self.places: list[np.ndarray] = []  # for each text column
        alike = table.number_names == agreed.numbers
        if alike and not (agreed.texts or agreed.units or table.units):
            return
        wanted = [*agreed.numbers, *agreed.texts]
        own = counterparts([*wanted, *filter(None, [agreed.label])], column_names(table))
        if lacking := next((name for name in wanted if name not in own), None):
            raise DksvdError(f"{table.source} has no column {lacking!r}, which the model needs")
        place = {name: number for number, name in enumerate(table.number_names)}
        for number, name in enumerate(agreed.numbers):
            unit = agreed.units.get(name, "")
            if own[name] in table.texts:
                self._flags[number] = self._as_flags(own[name], unit)
            elif unit or own[name] in table.units:
                self._require_unit(own[name], table.numbers[:, place[own[name]]], unit)
        if not alike:
            self._order = np.array([place.get(own[name], 0) for name in agreed.numbers], int)
        for name, categories in zip(agreed.texts, encoding.categories, strict=True):
            cells = _cells(table, own[name], categories)
            self.places.append(_places(cells, categories, flags=agreed.units.get(name) == FLAG))

    def _as_flags(self, name: str, unit: str) -> Texts:
        table = self.table
        texts = table.texts[name]
        keys = list(map(value_key, texts.values))
        if (unit == FLAG and set(keys) <= TRUTH.keys()) or (not unit and are_flags(keys)):
            return Texts(texts.codes, tuple(keys))
        word = next((v for v in texts.values if not is_number(value_key(v))), "text")
        worded = f"{table.source}: column {name!r} holds {word[:40]!r}, which is no number"
        raise DksvdError(table.faults.get(name, worded))

    def _require_unit(self, name: str, numbers: np.ndarray, unit: str) -> None:
        table = self.table
        own = table.units.get(name, "")
        if unit == FLAG:
            fits = not own and not ((numbers != 0) & (numbers != 1) & ~np.isnan(numbers)).any()
        else:  # An array can only give a date as its number.
            fits = comparable(unit, own) or bool(table.label and not own)
        if not fits and not np.isnan(numbers).all():
            raise DksvdError(
                f"{table.source}: column {name!r} holds {described(own)}, "
                f"but the model takes {described(unit)}"
            )

    def numbers(self, rows: np.ndarray | slice) -> np.ndarray:
        """The number columns, which come first in the matrix."""
        numbers = self.table.numbers[rows]
        numbers = np.ascontiguousarray(numbers, np.result_type(numbers, np.float32))
        if self._order is not None:
            numbers = numbers if numbers.shape[1] else np.zeros((len(numbers), 1))
            numbers = numbers.take(self._order, axis=1)
        for number, flags in self._flags.items():
            truths = np.array([*map(TRUTH.__getitem__, flags.values), np.nan])
            numbers[:, number] = truths[flags.codes[rows]]
        return numbers

    def matrix(self, rows: np.ndarray | slice) -> np.ndarray:
        """(rows, width), NaN where missing or unknown. Float64 only if the source needs it.

        The result may be a view of the table, so it must not be changed.
        """
        numbers = self.numbers(rows)
        if not self.places:
            return numbers
        matrix = np.zeros((len(numbers), self.encoding.width), numbers.dtype)
        start = numbers.shape[1]
        matrix[:, :start] = numbers
        for places, categories in zip(self.places, self.encoding.categories, strict=True):
            own = places[rows]
            known = np.flatnonzero(own >= 0)
            matrix[known, start + own[known]] = 1
            matrix[own < 0, start : start + len(categories)] = np.nan
            start += len(categories)
        return matrix

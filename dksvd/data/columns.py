"""Finding a table's columns, and the columns that a federation has agreed on."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from dksvd.base.errors import Refusal
from dksvd.base.records import Record
from dksvd.data.encoder import Encoder
from dksvd.data.table import Table, Texts, find_place, is_number, positions, value_key


class Columns(Record):
    label: str | None  # None: dictionary learning without labels
    numbers: tuple[str, ...]
    texts: tuple[str, ...] = ()
    varied: tuple[str, ...] = ()  # texts with so many values that the rare ones are pooled
    # These three are left out.
    identifiers: tuple[str, ...] = ()
    record_numbers: tuple[str, ...] = ()
    empty: tuple[str, ...] = ()
    missing: dict[str, tuple[str, ...]] = {}  # the codes for missing values that all sites declare
    partly_missing: tuple[str, ...] = ()  # the columns for which only some sites declare a code
    thinning: int = Field(1, ge=1)  # each site uses one row in so many
    image_shape: tuple[int, int, int] | None = None
    numbered: int = 0  # how many columns the files had, if they had no names
    units: dict[str, str] = {}  # as in Table.units, or FLAG
    encoder: Encoder | None = None  # its features are the last of the numbers

    @property
    def encoded(self) -> range:
        """The places of the encoder's features among the numbers."""
        width = self.encoder.width if self.encoder else 0
        return range(len(self.numbers) - width, len(self.numbers))

    @property
    def pretrained(self) -> Encoder | None:
        """The encoder, unless it only resizes images."""
        return self.encoder if self.encoder and self.encoder.sha256 else None

    @property
    def ordinary_numbers(self) -> tuple[str, ...]:
        return self.numbers[: self.encoded.start]

    @model_validator(mode="after")
    def _features_come_last(self) -> Self:
        if self.encoder and self.numbers[-self.encoder.width :] != self.encoder.features:
            raise ValueError("the columns do not match the encoder")
        return self


def numbered_columns(table: Table) -> int:
    """How many columns there are, if they go by position; an array's labels do not count."""
    names = [name for name in _file_columns(table) if name != table.label]
    return len(names) if tuple(names) == positions(len(names)) else 0


def column_names(table: Table) -> tuple[str, ...]:
    return table.order or (*table.number_names, *table.texts)


def _file_columns(table: Table) -> tuple[str, ...]:
    """Without an encoder's features, which no option can name and no position counts."""
    names = column_names(table)
    features = table.features_of(names)
    return names[: len(names) - len(features)]


def find_column(table: Table, wanted: str, by_position: bool = True) -> str | None:
    """The table's own spelling of a column given by name or, failing that, by position."""
    if wanted in table.texts:  # A label is among these, and there may be thousands of numbers.
        return wanted
    place = find_place(names := _file_columns(table), wanted, by_position)
    return None if place is None else names[place]


def need_column(table: Table, wanted: str, option: str) -> str:
    found = find_column(table, wanted)
    if found is None:
        raise Refusal(f"the data has no column {wanted!r}, which {option} names")
    return found


def column_texts(table: Table, name: str) -> Texts:
    """A column as classes or categories. Plain numbers come in their shortest spelling."""
    if name in table.texts or name in table.units:
        return written_texts(table, name)
    return Texts.of(table.numbers[:, table.number_names.index(name)])


def written_texts(table: Table, name: str) -> Texts:
    """As column_texts, but numbers that were written as text keep it: 010 is not 10."""
    if name in table.texts:
        return table.texts[name]
    numbers = table.numbers[:, table.number_names.index(name)]
    if name not in table.written:
        return Texts.of(numbers)
    cells = table.written[name]
    codes = np.where(np.isnan(numbers), -1, cells.codes)
    held = np.bincount(codes + 1, minlength=len(cells.values) + 1)[1:] > 0
    return Texts(codes, cells.values).only(held)


def category_texts(table: Table, name: str) -> Texts:
    """As written, unless that is in a notation such as 1,5 that other sites may not share."""
    texts = written_texts(table, name)
    if name in table.texts or all(is_number(value_key(value)) for value in texts.values):
        return texts
    return column_texts(table, name)


def missing_codes(entries: Iterable[str], table: Table) -> dict[str, tuple[str, ...]]:
    """An owner's --missing entries by the table's own column names; "" is any column."""
    codes: dict[str, tuple[str, ...]] = {}
    for column, _, code in (entry.rpartition("=") for entry in entries):
        if (name := find_column(table, column) if column else "") is not None:
            codes[name] = (*codes.get(name, ()), value_key(code))
    return codes


def renamed(texts: Texts, label_map: Mapping[str, str]) -> Texts:
    new = {value_key(old): name for old, name in label_map.items()}
    if not new:
        return texts
    return Texts(texts.codes, tuple(new.get(value_key(value), value) for value in texts.values))

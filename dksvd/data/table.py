"""A file or array in memory, before the federation has agreed on anything."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from functools import lru_cache

import numpy as np

ARRAY_LABEL = "y"
"""The label column of an .npz file or of arrays. Their features are named "1", "2", …"""


def name_key(name: str) -> str:
    """What two spellings of one column name share: case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_place(names: Sequence[str], wanted: str, by_position: bool = True) -> int | None:
    """Where a column is, by name or else by position among the named ones: 1 is first, -1 last."""
    key, places = name_key(wanted), [place for place, name in enumerate(names) if name]
    for place in places:
        if name_key(names[place]) == key:
            return place
    position = int(key) if by_position and key.removeprefix("-").isdecimal() else 0
    return places[position - (position > 0)] if 1 <= abs(position) <= len(places) else None


def value_key(value: object) -> str:
    """What two spellings of one class or category share: as name_key, and 1 equals 1.0."""
    text = name_key(str(value))
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text
    if "_" in text or not number.is_finite() or abs(number.adjusted()) > 30:
        return text
    return str(int(number)) if number == int(number) else f"{number.normalize():f}"


def is_number(key: str) -> bool:
    """Whether a value_key is that of a number."""
    return key.isascii() and key.removeprefix("-").replace(".", "", 1).isdecimal()


def largest_magnitude(numbers: np.ndarray) -> float:
    """Of real numbers, without a copy of them. NaN does not count."""
    return max(np.fmax.reduce(numbers, None, initial=0), -np.fmin.reduce(numbers, None, initial=0))


@lru_cache(4)
def positions(count: int) -> tuple[str, ...]:
    """The names of columns that have none."""
    return tuple(str(place + 1) for place in range(count))


@dataclass(frozen=True)
class Texts:
    """A column as its distinct values, and each row's place among them; -1 where missing."""

    codes: np.ndarray
    values: tuple[str, ...]

    @staticmethod
    def of(column: np.ndarray) -> "Texts":
        """From an array of numbers, where NaN is missing, or of strings, where "" is."""
        distinct, codes = np.unique(column, return_inverse=True)
        if column.dtype.kind == "f":
            values = tuple(value_key(value) for value in distinct if not np.isnan(value))
            return Texts(np.where(np.isnan(column), -1, codes), values)
        values = tuple(str(value) for value in distinct)
        blank = np.array([not value.strip() for value in values], bool)
        return Texts(np.where(blank[codes], -1, codes), values)


@dataclass(frozen=True)
class Table:
    """Rows with named columns. Names are as written; look them up through name_key."""

    source: str  # the file's name, for messages
    numbers: np.ndarray  # (rows, number columns) of any real dtype, NaN where missing
    number_names: tuple[str, ...]
    texts: dict[str, Texts] = field(default_factory=dict)
    image_shape: tuple[int, int, int] | None = None  # height, width, channels
    label: str | None = None  # the label column, where the format fixes it
    order: tuple[str, ...] = ()  # all column names, left to right, for columns given by position
    # Why a column cannot serve as numbers, naming the file, row and value. It is raised only if a
    # job uses the column, and never sent to a peer.
    faults: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: np.ndarray | slice) -> "Table":
        texts = {name: Texts(text.codes[rows], text.values) for name, text in self.texts.items()}
        return replace(self, numbers=self.numbers[rows], texts=texts)

    def renamed(self, new: dict[str, str]) -> "Table":
        return replace(
            self,
            number_names=tuple(new.get(name, name) for name in self.number_names),
            texts={new.get(name, name): texts for name, texts in self.texts.items()},
            order=tuple(new.get(name, name) for name in self.order),
            faults={new.get(name, name): fault for name, fault in self.faults.items()},
        )


SiteTables = tuple[Table, Table | None]
"""A site's rows, and its own test rows if it has any."""


def table_from_arrays(x: np.ndarray, y: np.ndarray | None, source: str = "x") -> Table:
    """x is (rows, features), or images as (rows, height, width[, channels]). Not copied."""
    numbers = x.reshape(len(x), math.prod(x.shape[1:]))
    names = positions(numbers.shape[1])
    shape = (x.shape[1], x.shape[2], math.prod(x.shape[3:])) if x.ndim > 2 else None
    texts = {} if y is None else {ARRAY_LABEL: Texts.of(y)}
    return Table(source, numbers, names, texts, shape, ARRAY_LABEL, (*names, *texts))

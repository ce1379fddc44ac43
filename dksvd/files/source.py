"""What the reader of each format hands over: names, and rows as Arrow batches."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dksvd.base import limits
from dksvd.base.errors import DksvdError
from dksvd.files.notation import Notation

BLOCK_CELLS = 2**20
NARROW, MAX_BLOCKS = 128, 4
INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
"""What pandas calls a row index that has no name."""

Item = TypeVar("Item")
Array = Any
"""A pyarrow.Array. This module does not import pyarrow, which an .npz file does not need."""


RowNumbers = Sequence[int] | np.ndarray


class Batch(NamedTuple):
    rows: RowNumbers  # each row's number as an editor shows it
    columns: list[Array]


@dataclass(frozen=True)
class Source:
    name: str
    columns: tuple[str, ...]  # "" for a row index or an empty margin, which is left out
    batches: Callable[[], Iterator[Batch]]  # each call starts from the first row
    usual_mark: str | None = "."  # the decimal mark if no cell tells
    notation: Notation | None = None  # if the format has settled it
    length: int = 0  # the number of rows, if the format states it


def block_cells(width: int) -> int:
    """Each column of a block has a fixed cost, so a wide table gets larger blocks."""
    return BLOCK_CELLS * min(max(1, width // NARROW), MAX_BLOCKS)


def numbered(batches: Iterable[list[Array]]) -> Iterator[Batch]:
    """For formats without a header row."""
    done = 0
    for columns in batches:
        if length := len(columns[0]):
            yield Batch(range(done + 1, done + 1 + length), columns)
            done += length


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Reads each item while the caller works on the one before."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item


def check_width(columns: int, where: str) -> None:
    if columns > limits.MAX_FEATURES + 1:  # One may be the label.
        raise DksvdError(
            f"{where} has {columns:,} columns; the limit is {limits.MAX_FEATURES:,} and a label."
        )


def check_length(rows: int, where: str) -> None:
    if rows > limits.MAX_ROWS:
        raise DksvdError(f"{where} has too many rows; the limit is {limits.MAX_ROWS:,}.")


def checked_names(written: Iterable[object], where: str) -> tuple[str, ...]:
    names = tuple("" if INDEX_NAME.fullmatch(str(name)) else str(name).strip() for name in written)
    check_width(len(names), where)
    places: dict[str, int] = {}
    for place, name in enumerate(names, 1):
        if name and (first := places.setdefault(name, place)) != place:
            raise DksvdError(
                f"{where}: columns {first} and {place} are both named {name!r}. Rename one."
            )
    return names

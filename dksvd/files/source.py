"""What the reader of each table format hands over."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dksvd import limits
from dksvd.data.table import name_key
from dksvd.errors import DksvdError
from dksvd.files.notation import Notation

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

BLOCK_CELLS = 2**20
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a file."""

    rows: Sequence[int]  # each row's number as an editor shows it
    numbers: np.ndarray  # (rows, columns) float64; NaN where the cell needs a closer look
    cells: Callable[[int, np.ndarray | slice], list[str]]  # some rows of a column, as written


@dataclass(frozen=True)
class Source:
    name: str
    columns: tuple[str, ...]  # "" for a row index or an empty margin, which is left out
    notation: Notation
    blocks: Callable[[], Iterator[Block]]  # each call starts from the first row


def typed_block(start: int, columns: Sequence[Any]) -> Block:
    """From arrays of numbers or of strings, masked where missing."""
    length = len(columns[0])
    numbers = np.full((length, len(columns)), np.nan, order="F")
    for place, column in enumerate(columns):
        if column.dtype.kind in "iuf":
            numbers[:, place] = np.ma.filled(column.astype(float), np.nan)

    def cells(place: int, picked: np.ndarray | slice) -> list[str]:
        return ["" if cell is None else str(cell) for cell in columns[place][picked].tolist()]

    return Block(range(start + 1, start + 1 + length), numbers, cells)


def check_width(columns: int, where: str) -> None:
    if columns > limits.MOST_FEATURES + 1:  # one may be the label
        raise DksvdError(
            f"{where} has {columns:,} columns; the limit is {limits.MOST_FEATURES:,} and a label."
        )


def check_names(names: Sequence[str], where: str) -> None:
    check_width(len(names), where)
    places: dict[str, int] = {}
    for place, name in enumerate(names, 1):
        if name and (first := places.setdefault(name_key(name), place)) != place:
            raise DksvdError(
                f"{where}: columns {first} and {place} are both named {name!r}, "
                "since case and spacing do not count. Rename one."
            )


def connect() -> "DuckDBPyConnection":
    """A database in memory that downloads, prints and writes nothing."""
    import duckdb

    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": "",
        }
    )
    database.execute("set enable_progress_bar = false")
    return database

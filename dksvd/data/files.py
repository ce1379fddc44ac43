"""A user's file as a Table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from dksvd.data.arrays import holds_own_test, read_npz
from dksvd.data.table import Table, Texts

Part = Literal["train", "test"]


class Reading(BaseModel, frozen=True):
    """How an owner says to read a file."""

    header: bool | None = Field(default=None, description="Whether a row names the columns.")
    separator: str | None = Field(default=None, description="The character between cells.")
    decimal: str | None = Field(default=None, description="The decimal mark.")
    sheet: str | None = Field(default=None, description="The sheet of a workbook.")
    missing: tuple[str, ...] = Field(default=(), description="CODE or COLUMN=CODE.")


PLAIN = Reading()


def read_table(path: str | Path, reading: Reading = PLAIN, part: Part = "train") -> Table:
    path = Path(path)
    if path.suffix == ".npz":
        return read_npz(path, part)
    import duckdb

    found = duckdb.connect().execute("from read_csv(?, nullstr=['', '?'])", [str(path)])
    columns = {
        str(int(name[6:]) + 1) if name.startswith("column") else name: column
        for name, column in found.fetchnumpy().items()
    }
    texts = {
        name: Texts.of(np.ma.filled(column, "").astype(str))
        for name, column in columns.items()
        if column.dtype.kind not in "iuf"
    }
    names = tuple(name for name in columns if name not in texts)
    numbers = np.stack([np.ma.filled(columns[name].astype(float), np.nan) for name in names], 1)
    return Table(path.name, numbers, names, texts, order=tuple(columns))


def read_own_test(path: str | Path, reading: Reading = PLAIN) -> Table | None:
    path = Path(path)
    holds = path.suffix == ".npz" and holds_own_test(path)
    return read_table(path, reading, "test") if holds else None


def stream_table(
    path: str | Path, reading: Reading = PLAIN, as_text: Sequence[str] = (), part: Part = "test"
) -> Iterator[Table]:
    yield read_table(path, reading, part)

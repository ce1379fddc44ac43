"""Arrays from an .npz file, checked."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from dksvd import limits
from dksvd.data.table import Table, Texts, table_from_arrays
from dksvd.errors import DksvdError
from dksvd.files import source
from dksvd.files.gather import Column
from dksvd.files.notation import Notation
from dksvd.files.reading import Reading, place_of

CHANNEL_COUNTS = (1, 3, 4)
CHECKED_AT_ONCE = 2**22


def read_npz(path: Path, reading: Reading, part: str) -> Table:
    with _opened(path) as archive:
        suffix = f"_{part}" if f"x_{part}" in archive else ""
        if f"x{suffix}" not in archive:
            raise DksvdError(
                f"{path.name} holds the arrays [{', '.join(archive)}]. "
                f"Save the rows as x and the labels as y, or as x_{part} and y_{part}."
            )
        x = _checked_rows(np.asarray(archive[f"x{suffix}"]), f"{path.name}: x{suffix}")
        y = None
        if f"y{suffix}" in archive:
            y = checked_labels(archive[f"y{suffix}"], len(x), f"{path.name}: y{suffix}")
    table = table_from_arrays(x, y, path.name)
    return _without_codes(table, reading) if reading.missing else table


def stream_npz(path: Path, reading: Reading, part: str, as_text: Sequence[str]) -> Iterator[Table]:
    table = read_npz(path, reading, part)
    places = {place_of(column, table.order, table.source) for column in as_text}
    features = len(table.number_names)
    moved = sorted(place for place in places if place < features)
    names = tuple(name for place, name in enumerate(table.number_names) if place not in moved)
    step = max(1, source.BLOCK_CELLS // features)
    for start in range(0, len(table), step):
        block = table.take(slice(start, start + step))
        if moved:
            texts = {table.order[place]: Texts.of(block.numbers[:, place]) for place in moved}
            numbers = np.delete(block.numbers, moved, axis=1)
            block = replace(block, numbers=numbers, number_names=names, texts=block.texts | texts)
        yield block


def holds_own_test(path: Path) -> bool:
    with _opened(path) as archive:
        return "x_test" in archive


def checked_labels(labels: object, rows: int, where: str) -> np.ndarray:
    """One number or string a row."""
    y = np.asarray(labels)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim != 1:
        raise DksvdError(
            f"{where} has shape {y.shape}, but must hold one label a row. "
            "If it is one-hot, use y.argmax(axis=1)."
        )
    if len(y) != rows:
        raise DksvdError(f"{where} has {len(y):,} labels for {rows:,} rows. Give one label a row.")
    if y.dtype.kind not in "biufSU":
        raise DksvdError(f"{where} holds {y.dtype} values. Labels are real numbers or strings.")
    if y.dtype.kind == "f":
        _refuse_infinities(y[:, None], where)
    return np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y


@contextmanager
def _opened(path: Path) -> Iterator[NpzFile]:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            yield archive
    except DksvdError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise DksvdError(
                f"{path.name} holds Python objects, which are unsafe to load. "
                "Save x.astype(float) and y.astype(str)."
            ) from None
        raise DksvdError(
            f"{path.name} is not a readable .npz file ({error}). Save it again with numpy.savez."
        ) from None


def _without_codes(table: Table, reading: Reading) -> Table:
    """Integers have no NaN, so they are widened if a code occurs among them."""
    codes = reading.missing_codes(table.order, table.source)
    numbers, texts = table.numbers, dict(table.texts)
    for place, name in enumerate(table.order):
        column = Column(Notation("."), codes[place])
        if name in texts:
            texts[name], _ = column.without_missing(texts[name])
            continue
        for code in column.missing_numbers:
            if (hits := numbers[:, place] == code).any():
                numbers = numbers.astype(np.promote_types(numbers.dtype, np.float32), copy=False)
                numbers[hits, place] = np.nan
    return replace(table, numbers=numbers, texts=texts)


def _checked_rows(x: np.ndarray, where: str) -> np.ndarray:
    if x.dtype.kind not in "biuf":
        raise DksvdError(f"{where} holds {x.dtype} values, but must hold real numbers.")
    if not 2 <= x.ndim <= 4:
        raise DksvdError(
            f"{where} has shape {x.shape}. "
            "Give (rows, features), or images as (rows, height, width[, channels])."
        )
    if not x.size:
        raise DksvdError(f"{where} is empty: its shape is {x.shape}.")
    if (features := math.prod(x.shape[1:])) > limits.MOST_FEATURES:
        raise DksvdError(
            f"{where} has {features:,} values a row; the limit is {limits.MOST_FEATURES:,}."
        )
    if x.ndim == 4 and x.shape[1] in CHANNEL_COUNTS and x.shape[3] not in CHANNEL_COUNTS:
        x = np.moveaxis(x, 1, 3)
    if x.dtype.kind == "f":
        _refuse_infinities(x, where)
    return x


def _refuse_infinities(x: np.ndarray, where: str) -> None:
    step = max(1, CHECKED_AT_ONCE // math.prod(x.shape[1:]))
    for start in range(0, len(x), step):
        infinite = np.isinf(x[start : start + step])
        if infinite.any():
            row, column = np.argwhere(infinite.reshape(len(infinite), -1))[0]
            raise DksvdError(
                f"{where} is infinite in row {start + row + 1}, column {column + 1}. "
                "Write NaN for a missing value."
            )

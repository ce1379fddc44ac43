"""Arrays from an .npz file, checked."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from dksvd.base import limits
from dksvd.base.errors import DksvdError
from dksvd.data.table import Table, table_from_arrays
from dksvd.files.notation import MissingCodes, Notation
from dksvd.files.reading import Reading, codes_by_column
from dksvd.files.source import check_length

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
        _check_header(archive, f"x{suffix}", f"{path.name}: x{suffix}")
        x = _checked_rows(np.asarray(archive[f"x{suffix}"]), f"{path.name}: x{suffix}")
        y = None
        if f"y{suffix}" in archive:
            y = checked_labels(archive[f"y{suffix}"], len(x), f"{path.name}: y{suffix}")
    table = table_from_arrays(x, y, path.name)
    return _without_codes(table, reading) if reading.missing else table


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
    codes = codes_by_column(reading.missing, table.order, table.source)
    numbers, texts = table.numbers, dict(table.texts)
    for place, name in enumerate(table.order):
        missing = MissingCodes(codes[place], reading.not_missing, Notation("."))
        if name in texts:
            texts[name] = texts[name].only([v.strip() not in missing for v in texts[name].values])
            continue
        for code in missing.numbers:
            if (hits := numbers[:, place] == code).any():
                numbers = numbers.astype(np.promote_types(numbers.dtype, np.float32), copy=False)
                numbers[hits, place] = np.nan
    return replace(table, numbers=numbers, texts=texts)


def _check_header(archive: NpzFile, key: str, where: str) -> None:
    """The shape is checked before anything is unpacked."""
    assert archive.zip is not None
    with archive.zip.open(f"{key}.npy" if f"{key}.npy" in archive.zip.namelist() else key) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.kind not in "biufO":  # NumPy refuses objects by itself.
        raise DksvdError(f"{where} holds {dtype} values, but must hold real numbers.")
    if not 2 <= len(shape) <= 4:
        raise DksvdError(
            f"{where} has shape {shape}. "
            "Give (rows, features), or images as (rows, height, width[, channels])."
        )
    if not math.prod(shape):
        raise DksvdError(f"{where} is empty: its shape is {shape}.")
    if (features := math.prod(shape[1:])) > limits.MAX_FEATURES:
        raise DksvdError(
            f"{where} has {features:,} values a row; the limit is {limits.MAX_FEATURES:,}."
        )
    check_length(shape[0], where)


def _checked_rows(x: np.ndarray, where: str) -> np.ndarray:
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

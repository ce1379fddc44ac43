"""Whole Arrow columns as numbers or as text. What Arrow cannot cast is left to cells.py."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from dksvd.data.table import DATE, Texts
from dksvd.files.notation import MissingCodes, looks_numeric
from dksvd.files.source import Array
from dksvd.files.spill import Matrix

TRIED_FIRST = 32
"""A cast is slow to fail, so it is tried on so many cells before the whole column."""

SEARCHED_ROWS = (0, 4, 64, 1024, None)
AS_POINT = {",": bytes.maketrans(b",.", b".x"), None: bytes.maketrans(b".", b"x")}
MARKED_NUMBER = r"^\D{0,5}[\d'’\pZ]*[.,][\d.,'’\pZ]*\d\D{0,5}$|\d[.,]\d*[eE][-+]?\d"


def is_number(kind: pa.DataType) -> bool:
    return types.is_floating(kind) or types.is_integer(kind) or types.is_decimal(kind)


def is_date(kind: pa.DataType) -> bool:
    return types.is_date(kind) or types.is_timestamp(kind)


def as_numbers(column: Array) -> np.ndarray:
    """From a column whose type is a number or a date. NaN where missing."""
    if is_date(column.type):
        micros = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)
        return as_numbers(micros.view(pa.int64())) / 1e6
    if types.is_decimal(column.type):  # Arrow's direct cast can be off in the last bit.
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def as_strings(column: Array) -> Array:
    kind = column.type
    if kind == pa.string():
        return column
    if types.is_dictionary(kind):
        return as_strings(column.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType):
        return as_strings(column.storage)
    if types.is_timestamp(kind) or types.is_time(kind):
        zoned = bool(getattr(kind, "tz", None))
        text = (column.view(pa.timestamp(kind.unit)) if zoned else column).cast(pa.string())
        return pc.replace_substring_regex(
            text, r"\.0*$|(\.\d*[1-9])0*$|$", r"\1" + "+00" * zoned, max_replacements=1
        )
    try:
        return column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, records and raw bytes
        return pa.array([None if c is None else str(c) for c in column.to_pylist()], pa.string())


class Caster:
    """Casts a text column, batch by batch, while it holds plain numbers or ISO dates."""

    def __init__(self) -> None:
        # Each way is a unit, and whether spaces and words for missing values are removed first.
        self.ways = [("", False), (DATE, False), ("", True), (DATE, True)]
        self.unit: str | None = None

    def cast(self, column: Array, missing: MissingCodes) -> np.ndarray | None:
        if self.unit is None:
            first = as_strings(column.slice(0, 1))[0].as_py() or ""
            if first[:1].isalpha() and first not in missing:
                return None
        while self.ways:
            unit, tidy = self.ways[0]
            try:
                if self.unit is None and len(column) > TRIED_FIRST:
                    _cast(column.slice(0, TRIED_FIRST), unit, tidy, missing)
                if self.unit in (None, unit):
                    numbers, self.unit = _cast(column, unit, tidy, missing), unit
                    return numbers
            except pa.ArrowInvalid:
                pass
            del self.ways[0]
        return None


def _cast(column: Array, unit: str, tidy: bool, missing: MissingCodes) -> np.ndarray:
    column = as_strings(column)
    if tidy:
        column = pc.ascii_trim_whitespace(column)
        absent = pc.is_in(column, _spellings(missing))
        column = pc.if_else(absent, pa.nulls(len(column), pa.string()), column)
    if unit:
        return as_numbers(column.cast(pa.timestamp("us")))
    if missing.notation.mark != ".":
        nulls, offsets, text = column.buffers()
        text = pa.py_buffer(text.to_pybytes().translate(AS_POINT[missing.notation.mark]))
        buffers = [nulls, offsets, text]
        column = pa.Array.from_buffers(column.type, len(column), buffers, offset=column.offset)
    return as_numbers(column.cast(pa.float64()))


@lru_cache(16)
def _spellings(missing: MissingCodes) -> Array:
    words = [*missing.words, *map(str.upper, missing.words), *missing.codes]
    return pa.array(words, pa.string())


def marked_numbers(columns: Iterable[Array]) -> Iterator[str]:
    """The cells that are numbers with a point or a comma, from the top rows down."""
    marked = []
    for column in columns:
        column = column.dictionary if types.is_dictionary(column.type) else column
        if types.is_string(column.type) or types.is_large_string(column.type):
            text = column.buffers()[2].to_pybytes()
            marked += [column] * (b"." in text or b"," in text)
    for start, stop in pairwise(SEARCHED_ROWS if marked else ()):
        cells = pa.concat_arrays([as_strings(column[start:stop]) for column in marked])
        found = cells.filter(pc.match_substring_regex(cells, MARKED_NUMBER))
        yield from filter(looks_numeric, map(str.strip, found.to_pylist()))


def as_texts(parts: Iterable[Array], missing: MissingCodes | set[str], cells: int) -> Texts:
    """A column's stripped values and codes. `cells` is the size of all such columns together."""
    places: dict[str, int] = {}
    codes = Matrix(np.int32, cells=cells)
    for part in parts:
        if not types.is_dictionary(part.type):
            part = (part if types.is_boolean(part.type) else as_strings(part)).dictionary_encode()
        size, indices = len(part.dictionary), part.indices
        if part.null_count:
            indices = indices.cast(pa.int32()).fill_null(size)
        indices = indices.to_numpy().astype(np.intp)
        # A stored dictionary may list values that no row has.
        used = np.zeros(size + 1, bool)
        used[indices] = True
        written = as_strings(part.dictionary).to_numpy(zero_copy_only=False)[used[:size]]
        recoded = np.full(size + 1, -1, np.int32)
        recoded[:size][used[:size]] = [
            -1
            if (text := (cell or "").strip()) in missing
            else places.setdefault(text, len(places))
            for cell in written
        ]
        codes.append([recoded.take(indices)], len(part))
    return Texts(codes.finish()[:, 0], tuple(places))

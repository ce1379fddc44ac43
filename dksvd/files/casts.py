"""Whole Arrow columns as numbers or as text. What Arrow cannot cast is left to cells.py."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from dksvd.data.table import DATE, Texts
from dksvd.files.notation import MissingCodes
from dksvd.files.source import Array
from dksvd.files.spill import Matrix

NUMBER, WORDS = "number", "words"
PLAIN_CELL = re.compile(
    rf"(?P<{NUMBER}>[-+]?\d*[.,]?\d*([eE][-+]?\d+)?)|(?P<{DATE}>\d{{4}}-\d\d-\d\d([T ][\d:.]+)?)"
)
EPOCH, SECOND = np.datetime64(0, "s"), np.timedelta64(1, "s")
SEARCHED_ROWS = (0, 4, 64, 1024, None)
AS_POINT = {",": bytes.maketrans(b",.", b".x"), None: bytes.maketrans(b".", b"x")}
MARKED_NUMBER = r"^\D{0,5}[\d'’\pZ]*[.,][\d.,'’\pZ]*\d\D{0,5}$|\d[.,]\d*[eE][-+]?\d"


def is_number(column: Array) -> bool:
    plain = isinstance(column, (pa.FloatingPointArray, pa.IntegerArray))
    return plain or types.is_decimal(column.type)


def is_date(column: Array) -> bool:
    return isinstance(column, (pa.TimestampArray, pa.Date32Array, pa.Date64Array))


def as_numbers(column: Array) -> np.ndarray:
    """From a column whose type is a number or a date. NaN where missing."""
    if types.is_decimal(column.type):  # Arrow's direct cast can be off in the last bit.
        column = column.cast(pa.string()).cast(pa.float64())
    values = column.to_numpy(zero_copy_only=False)
    return (values - EPOCH) / SECOND if is_date(column) else values


def as_strings(column: Array) -> Array:
    kind = column.type
    if isinstance(column, pa.StringArray):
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


def likely_kind(column: Array, missing: MissingCodes) -> str:
    """NUMBER, DATE or WORDS, by the first cell that is not missing."""
    first = (str(column[0].as_py() or "").strip(),)
    if first[0] in missing:
        first = as_strings(column).unique().drop_null().to_numpy(zero_copy_only=False)
    cell = next((cell for cell in map(str.strip, first) if cell not in missing), "")
    return match.lastgroup or NUMBER if (match := PLAIN_CELL.fullmatch(cell)) else WORDS


class Caster:
    """Casts text columns of one kind together, because each call to Arrow has a fixed cost."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.tidy = False  # whether spaces and words for missing values must first be removed

    def cast(self, columns: list[Array], missing: MissingCodes) -> Iterable[np.ndarray | None]:
        """Each column's numbers, or None if it has a cell that Arrow cannot cast."""
        cells = pa.concat_arrays(list(map(as_strings, columns)))
        for tidy in (True,) if self.tidy else (False, True):
            with suppress(pa.ArrowInvalid):
                numbers = self._cast(_tidied(cells, missing) if tidy else cells, missing)
                self.tidy = tidy
                return numbers.reshape(len(columns), -1)
        if len(columns) == 1:
            return [None]
        return [row for column in columns for row in Caster(self.kind).cast([column], missing)]

    def _cast(self, cells: Array, missing: MissingCodes) -> np.ndarray:
        if self.kind == DATE:
            return as_numbers(cells.cast(pa.timestamp("us")))
        if missing.notation.mark != ".":
            nulls, offsets, text = cells.buffers()
            text = pa.py_buffer(text.to_pybytes().translate(AS_POINT[missing.notation.mark]))
            cells = pa.Array.from_buffers(cells.type, len(cells), [nulls, offsets, text])
        return as_numbers(cells.cast(pa.float64()))


def _tidied(cells: Array, missing: MissingCodes) -> Array:
    cells = pc.ascii_trim_whitespace(cells)
    words = pa.array([*missing.words, *map(str.upper, missing.words), *missing.codes], pa.string())
    return pc.if_else(pc.is_in(cells, words), pa.scalar(None, pa.string()), cells)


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
        yield from map(str.strip, found.to_pylist())


def encoded(column: Array) -> Array:
    """As a dictionary of distinct values, and each row's place in it."""
    if isinstance(column, pa.DictionaryArray):
        return column
    return (column if types.is_boolean(column.type) else as_strings(column)).dictionary_encode()


def as_texts(parts: Iterable[Array], missing: MissingCodes | set[str], cells: int) -> Texts:
    """A column's stripped values and codes. `cells` is the size of all such columns together."""
    places: dict[str, int] = {}
    codes = Matrix(np.int32, 1, cells=cells)
    for part in map(encoded, parts):
        written, indices = as_strings(part.dictionary).to_pylist(), part.indices
        if part.null_count:
            indices = indices.cast(pa.int32()).fill_null(len(written))
        indices = indices.to_numpy().astype(np.intp)
        # A stored dictionary may list values that no row has.
        used = np.zeros(len(written) + 1, bool)
        used[indices] = True
        recoded = np.full(len(used), -1, np.int32)
        for place in np.flatnonzero(used[:-1]).tolist():
            if (text := (written[place] or "").strip()) not in missing:
                recoded[place] = places.setdefault(text, len(places))
        codes.append(recoded.take(indices)[None])
    return Texts(codes.finish()[:, 0], tuple(places))

"""CSV and its kin. The csv module finds the cells, and DuckDB turns them into numbers.

DuckDB's own CSV reader is not used: it drops the rows after an unclosed quote without a word, and
cannot say which line a row came from.
"""

import csv
import gzip
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from dksvd.errors import DksvdError
from dksvd.files import source
from dksvd.files.layout import Layout, Record, find_layout, head_of
from dksvd.files.notation import Notation, settle
from dksvd.files.reading import Reading
from dksvd.files.source import Block, Source

SEPARATORS = "\t;|,"
"""The comma loses ties, because it is also a decimal mark."""

SAMPLED_LINES = 50
CHARACTERS_A_CELL = 4
JOINT = "\0"
CAST = "select try_cast(cell as double) as x from (select unnest(string_split(?, chr(0))) as cell)"
"""Without the subquery, each cell that is not a number takes hundreds of times as long."""


def open_delimited(path: Path, reading: Reading) -> Source:
    with _opened(path) as file:
        separator = reading.separator or _separator(file)
        file.seek(0)
        head = head_of(_records(file, separator, 0, path.name), path.name)
    layout = find_layout(head, reading, path.name)
    texts = (text for _, text in _joined_cells(path, separator, layout))
    marked = (text.split(JOINT) for text in texts if "." in text or "," in text)
    # Where semicolons separate, 1.234 is as likely to be a thousand as a fraction.
    notation = settle(reading.decimal, marked, None if separator == ";" else ".")
    return Source(
        path.name, layout.names, notation, lambda: _blocks(path, separator, layout, notation)
    )


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise DksvdError(
            f"{path.name} is not UTF-8 text. Save it as CSV in UTF-8, or as .xlsx or .parquet."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DksvdError(f"{path.name} is damaged ({error}). Compress it again.") from None


def _separator(file: TextIO) -> str:
    """The one that splits most of the first lines into equally many cells."""
    lines = list(islice(filter(str.strip, file), SAMPLED_LINES))
    if any(JOINT in line for line in lines):
        raise UnicodeError

    def agreeing(separator: str) -> int:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):  # The reading proper reports it, with its row.
            widths.update(map(len, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(SEPARATORS, key=agreeing)
    if 2 * agreeing(best) <= len(lines) and agreeing(" ") > max(agreeing(best), len(lines) / 2):
        return " "
    return best if agreeing(best) else ","


def _records(
    lines: Iterable[str], separator: str, before: int, name: str, stop: float = np.inf
) -> Iterator[Record]:
    """The rows that start within `stop` lines, then an empty one for the line after them."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    row = before + 1
    try:
        for cells in reader:
            yield row, cells
            row = before + reader.line_num + 1
            if reader.line_num >= stop:
                break
    except csv.Error as error:
        raise DksvdError(
            f"{name}, row {row}: a quoted cell does not end properly ({error}). "
            "Close the quote, and double any quote inside the cell."
        ) from None
    yield row, []


def _joined_cells(
    path: Path, separator: str, layout: Layout
) -> Iterator[tuple[Sequence[int], str]]:
    """Blocks of rows as their row numbers, and all their cells in one string."""
    width, padding = len(layout.names), f"{separator} \t\n\u00a0"
    with _opened(path) as file:
        done = sum(1 for _ in islice(file, layout.first_row - 1))
        while lines := file.readlines(source.BLOCK_CELLS * CHARACTERS_A_CELL):
            text = "".join(lines)
            if JOINT in text:
                raise UnicodeError
            regular = (line.count(separator) == width - 1 and line.strip(padding) for line in lines)
            if '"' not in text and separator != " " and not layout.unnamed and all(regular):
                text = text.removesuffix("\n").replace("\n", JOINT).replace(separator, JOINT)
                yield range(done + 1, done + 1 + len(lines)), text
                done += len(lines)
                continue
            # A quoted cell may run on past the block's last line.
            rows, joined = [], []
            for row, cells in _records(chain(lines, file), separator, done, path.name, len(lines)):
                if cells and (cells[0].strip() or "".join(cells).strip()):
                    rows.append(row)
                    joined.append(JOINT.join(layout.fitted(row, cells)))
            done = row - 1
            if rows:
                yield rows, JOINT.join(joined)


def _blocks(path: Path, separator: str, layout: Layout, notation: Notation) -> Iterator[Block]:
    """DuckDB converts each block while the next is being split."""
    with source.connect() as database, ThreadPoolExecutor(1) as caster:
        # The optimiser would work the whole query out as a constant, which is four times slower.
        database.execute("pragma disable_optimizer")

        def convert(rows: Sequence[int], text: str) -> Block:
            numbers = database.execute(CAST, [notation.for_casting(text)]).fetchnumpy()["x"]
            return _block(rows, np.ma.filled(numbers, np.nan).reshape(len(rows), -1), text)

        pending = None
        for rows, text in _joined_cells(path, separator, layout):
            ready, pending = pending, caster.submit(convert, rows, text)
            if ready:
                yield ready.result()
        if pending:
            yield pending.result()


def _block(rows: Sequence[int], numbers: np.ndarray, text: str) -> Block:
    """Most cells are plain numbers, so only those that are asked for become strings."""
    written = np.frombuffer(f"{JOINT}{text}{JOINT}".encode(), np.uint8)
    joints = np.flatnonzero(written == 0)
    starts, ends = (places.reshape(numbers.shape) for places in (joints[:-1], joints[1:]))

    def cells(place: int, picked: np.ndarray | slice) -> list[str]:
        first, sizes = starts[picked, place], ends[picked, place] - starts[picked, place]
        wanted = np.arange(sizes.sum()) + np.repeat(first - (sizes.cumsum() - sizes), sizes)
        return written[wanted].tobytes().decode().split(JOINT)[1:]

    return Block(rows, numbers, cells)

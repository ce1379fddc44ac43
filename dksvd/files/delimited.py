"""CSV and its kin, parsed by Arrow.

Arrow's parser takes an unclosed quote without a word and cannot say which line a row came from.
So a block goes to the csv module unless each of its lines is one complete row.
"""

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from dksvd.base import limits
from dksvd.base.errors import DksvdError
from dksvd.files import source
from dksvd.files.layout import Layout, Record, filled, find_layout, head_of
from dksvd.files.reading import Reading
from dksvd.files.source import Batch, Source

SEPARATORS = "\t;|,"
"""The comma loses ties, because it is also a decimal mark."""

NO_SEPARATOR = "\x1f"
"""For a file with only a column of text, whose commas and spaces separate nothing."""

SAMPLED_LINES, SAMPLED_CHARACTERS = 50, 2**16
HEAD_LINES = 100_000
"""The table must start within so many lines."""

CHARACTERS_A_CELL = 4


def open_delimited(path: Path, reading: Reading) -> Source:
    with _opened(path, reading) as file:
        lines = islice(_lines(file, path.name), HEAD_LINES)
        separator = reading.separator or _separator(lines, reading)
        file.seek(0)
        lines = islice(_lines(file, path.name), HEAD_LINES)
        head = head_of(_records(lines, separator, 0, path.name), path.name)
    layout = find_layout(head, reading, path.name)
    return Source(
        path.name,
        layout.names,
        lambda: source.ahead(_batches(path, reading, separator, layout)),
        # Where semicolons separate, 1.234 is as likely to be a thousand as a fraction.
        usual_mark=None if separator == ";" else ".",
    )


@contextmanager
def _opened(path: Path, reading: Reading) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=reading.encoding or "utf-8") as file:
            yield file
    except UnicodeError:
        raise DksvdError(
            f"{path.name} is not {reading.encoding or 'UTF-8'} text, or holds a zero byte. "
            "Name its encoding with --encoding, such as cp1252 or utf-16, or save it as UTF-8."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DksvdError(f"{path.name} is damaged ({error}). Compress it again.") from None


def _lines(file: TextIO, name: str) -> Iterator[str]:
    while line := file.readline(limits.MAX_LINE_CHARACTERS + 1):
        if len(line) > limits.MAX_LINE_CHARACTERS:
            raise DksvdError(
                f"{name} has too long a line; "
                f"the limit is {limits.MAX_LINE_CHARACTERS:,} characters."
            )
        if "\0" in line:
            raise UnicodeError
        yield line


def _separator(file: Iterable[str], reading: Reading) -> str:
    """The one that splits most of the first lines into equally many cells."""
    lines: list[str] = []
    for line in islice(filter(str.strip, file), SAMPLED_LINES):
        lines.append(line.removeprefix("\ufeff"))
        if len(lines) > 8 and sum(map(len, lines)) > SAMPLED_CHARACTERS:
            break
    if lines and reading.names_encoded(lines[0].strip().strip('"')):
        return NO_SEPARATOR

    def agreeing(separator: str) -> int:
        widths: Counter[int] = Counter()
        holding = (line for line in lines if separator in line or '"' in line)
        with suppress(csv.Error):  # The reading proper reports it, with its row.
            widths.update(map(len, csv.reader(holding, delimiter=separator, skipinitialspace=True)))
        return max((count for width, count in widths.items() if width > 1), default=0)

    votes = {separator: agreeing(separator) for separator in SEPARATORS}
    best = max(votes, key=votes.__getitem__)
    if 2 * votes[best] <= len(lines) and agreeing(" ") > max(votes[best], len(lines) / 2):
        return " "
    return best if votes[best] else ","


def _records(
    lines: Iterable[str], separator: str, before: int, name: str, stop: float = np.inf
) -> Iterator[Record]:
    """The rows that start within `stop` lines, then an empty one for the line after them."""
    unmarked = (line.removeprefix("\ufeff") for line in lines)
    reader = csv.reader(unmarked, delimiter=separator, skipinitialspace=True, strict=True)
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


def _batches(path: Path, reading: Reading, separator: str, layout: Layout) -> Iterator[Batch]:
    size = CHARACTERS_A_CELL * source.block_cells(len(layout.names))
    with _opened(path, reading) as file:
        lines = _lines(file, path.name)
        done = sum(1 for _ in islice(lines, layout.first_row - 1))
        while text := file.read(size) + next(lines, ""):
            if "\0" in text:
                raise UnicodeError
            if table := _parsed(text, separator, layout):
                batch, done = _without_blank_rows(table, done), done + len(table)
            else:
                # A quoted cell may run on past the block's last line.
                block = list(io.StringIO(text))
                records = list(
                    _records(chain(block, lines), separator, done, path.name, len(block))
                )
                batch, done = layout.batch(list(filled(records))), records[-1][0] - 1
            source.check_length(done, path.name)
            if len(batch.rows):
                yield batch


def _parsed(text: str, separator: str, layout: Layout) -> pa.RecordBatch | None:
    """A row of strings for each line, or None if the lines are not as regular as that."""
    if separator == " " or not separator.isascii():
        return None
    data = pa.py_buffer(text.encode())
    if '"' in text and not _quotes_are_plain(data, separator):
        return None
    names = [str(place) for place in range(layout.width)]
    try:
        table = arrow_csv.read_csv(
            data,
            arrow_csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(
                check_utf8=False,  # Python has just encoded it.
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return None
    [batch] = table.combine_chunks().to_batches()
    spare = (*layout.unnamed, *range(len(layout.names), layout.width))
    if any(batch[place].null_count < len(batch) for place in spare):
        return None
    return batch.select(range(len(layout.names))) if spare else batch


def _quotes_are_plain(data: pa.Buffer, separator: str) -> bool:
    """Whether every quote belongs to a cell that opens and closes within one line."""
    between = re.escape(separator) + r"\n"
    cell = rf'(?:"(?:[^"\n]|"")*"|[^"{between}]*)'
    offsets = pa.py_buffer(np.array([0, len(data)], np.int32))
    whole = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, data])
    return pc.match_substring_regex(whole, rf"^{cell}(?:[{between}]{cell})*$")[0].as_py()


def _without_blank_rows(batch: pa.RecordBatch, done: int) -> Batch:
    blank, columns = np.ones(len(batch), bool), batch.columns
    for column in columns:
        blank &= pc.utf8_is_space(column).fill_null(True).to_numpy(zero_copy_only=False)
        if not blank.any():
            return Batch(range(done + 1, done + 1 + len(batch)), columns)
    kept = np.flatnonzero(~blank)
    return Batch(done + 1 + kept, batch.take(kept).columns)

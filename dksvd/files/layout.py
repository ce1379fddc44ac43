"""Where the header and the rows are, in a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, zip_longest

import numpy as np
import pyarrow as pa

from dksvd.base.errors import DksvdError
from dksvd.data.table import MISSING_WORDS
from dksvd.files.dates import date_fields
from dksvd.files.notation import looks_numeric
from dksvd.files.reading import Reading
from dksvd.files.source import Batch, check_width, checked_names

Record = tuple[int, list[str]]
"""A row's number and its cells."""

HEAD_ROWS = range(20, 1_000)
HEAD_CELLS = 2**11

MISSING_MARK, SODIUM = "?", "Na"
NAME = re.compile(r"[\W_]*[^\W\d_]")
DIGITS = re.compile(r"\d+")
WITH_UNIT = re.compile(r"[\d.,]+ \D{1,6}")
FLAGS = frozenset({"true", "false", "yes", "no"})
PLACEHOLDER = re.compile(
    r"[-.*_]+|[<>≤≥~]=? ?[\d.,]+|unk(nown)?|missing|none|nil|refused|declined|pending|tbd|"
    r"n\.[ad]\.?|not (done|known|available|applicable|measured|recorded)|[-+]?inf",
    re.IGNORECASE,
)
"""What people type in place of a measurement."""

SAMPLED_CELLS = 7
CHANCE_COUNT = 4
"""A row of data may count up from 0 or 1 this far by chance."""

NAMES_A_DOUBT = 3
"""A header may hold one cell like data, such as a year, for so many names above numbers."""


@dataclass(frozen=True)
class Layout:
    source: str
    names: tuple[str, ...]  # "" for a row index or an empty margin
    first_row: int
    width: int  # the cells of a usual row, which may end in spare separators
    unnamed: tuple[int, ...] = ()  # columns that must be empty

    def batch(self, records: list[Record]) -> Batch:
        columns = zip(*(self._fitted(*record) for record in records), strict=True)
        rows = np.array([row for row, _ in records])
        return Batch(rows, [pa.array(cells, pa.string()) for cells in columns])

    def _fitted(self, row: int, cells: list[str]) -> list[str]:
        """A row's cells, one for each name."""
        width = len(self.names)
        if len(cells) < width:
            raise DksvdError(
                f"{self.source}, row {row} ends after column {len(cells)} of {width}. "
                "Mend or remove the row, or check --separator."
            )
        if len(cells) == width and not self.unnamed:
            return cells
        for place in (*self.unnamed, *range(width, len(cells))):
            if cells[place].strip():
                raise DksvdError(
                    f"{self.source}, row {row}: column {place + 1} holds {cells[place][:40]!r} but "
                    "has no name. Mend the row or the header, or give --separator or --no-header."
                )
        return cells[:width]


def filled(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if "".join(record[1]).strip())


def head_of(records: Iterable[Record], source: str) -> list[Record]:
    """The first rows that hold anything, stripped: enough to tell the layout."""
    head: list[Record] = []
    size = reach = 0
    for row, cells in filled(records):
        check_width(extent := _extent(cells), source)
        head.append((row, list(map(str.strip, cells))))
        size, reach = size + len(cells), max(reach, extent)
        # A last column that is still empty may be rarely filled, or just a trailing separator.
        enough = size > (HEAD_CELLS if reach >= len(cells) else 32 * HEAD_CELLS)
        if len(head) == HEAD_ROWS.stop or (len(head) >= HEAD_ROWS.start and enough):
            break
    return head


def find_layout(head: list[Record], reading: Reading, source: str) -> Layout:
    if not head:
        raise DksvdError(f"{source} is empty.")
    codes = {entry.rpartition("=")[2].strip() for entry in reading.missing}
    rows = [
        ["" if cell in codes or cell.casefold() in MISSING_WORDS else cell for cell in row]
        for _, row in head
    ]
    start = _title_rows([cells for _, cells in head])

    def is_header(at: int) -> bool | None:
        marked = zip(rows[at], head[at][1], strict=True)
        first = [cell or (own if own in ("", SODIUM) else MISSING_MARK) for cell, own in marked]
        return _is_header(first, rows[at + 1 :])

    if reading.header is False:  # Only a line that cannot be a row is a title.
        start = next((at for at in range(start) if len(head[at][1]) > 1), start)
    elif start and is_header(start) is False:
        start = 0
    row, first = head[start]
    header = reading.header
    if header is None:  # A row that holds the name of the column to be encoded is no data.
        header = any(map(reading.names_encoded, first)) or is_header(start)
    if header is None:
        raise DksvdError(
            f"{source}, row {row} could be column names or data. Give --header or --no-header."
        )
    usual = _usual(len(cells) for _, cells in head[start:])
    if not header:
        width = min(usual, max(_extent(cells) for _, cells in head[start:]))
        return Layout(source, tuple(str(place + 1) for place in range(width)), row, usual)

    names = checked_names(first[: _extent(first)], f"{source}, row {row}")
    # The first column in use may be a row index. Any other needs a name.
    margin = min(next(at for at, cell in enumerate(cells) if cell) for _, cells in head[start:])
    unnamed = tuple(at for at in range(margin + 1, len(names)) if not first[at])
    return Layout(source, names, row + 1, max(usual, len(names)), unnamed)


def _extent(cells: Sequence[str]) -> int:
    """The number of cells up to the last that holds anything."""
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1]), 0)


def _usual(counts: Iterable[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def _title_rows(rows: list[list[str]]) -> int:
    """How many leading rows hold much less than the rows of the table do."""
    counts = [sum(map(bool, cells)) for cells in rows]
    width, full = min(_usual(map(len, rows)), max(map(_extent, rows))), _usual(counts)
    for place, (cells, count) in enumerate(zip(rows, counts, strict=True)):
        index_and_one_name = cells[0] == "" and len(cells) == 2
        only_numbers = all(map(looks_numeric, filter(None, cells)))
        if index_and_one_name or only_numbers or (2 * count > full and len(cells) >= width):
            return place
    return 0


def _is_header(first: list[str], below: list[list[str]]) -> bool | None:
    """Whether a row holds names, or None if it could go either way.

    Column names leave the site. So a row is taken for them only if a name stands above a column
    of nothing but numbers, dates or flags, and several do for each cell that is like data.
    Missing cells are "" below, and MISSING_MARK in the first row if a code was written.
    """
    others = [row for row in below if row != first]  # Files joined end to end repeat the header.
    transposed = islice(zip_longest(first, *others), len(first))
    columns = [list(filter(None, cells[1:])) for cells in transposed]
    numbers = [place for place, cell in enumerate(first) if looks_numeric(cell)]
    words = sorted({at for at, cell in enumerate(first) if cell} - {*numbers})
    coded = {at for at in words if first[at] == MISSING_MARK}
    like_data = {at for at in words if _is_like(first[at], columns[at])}
    names = [at for at in words if at not in like_data and at not in coded]
    margin = next((at for at, cells in enumerate(columns) if cells), 0)
    gaps = sum(bool(columns[at]) and not first[at] for at in range(margin + 1, len(first)))
    needed = max(1, NAMES_A_DOUBT * (len(numbers) + len(like_data | coded) + gaps))
    # A column of codes such as 250 and V57 is no evidence, although most of them are numbers.
    pure = (
        at
        for at in names
        if NAME.match(first[at])
        and _are_typed(columns[at])
        and all(_is_typed(cell) or PLACEHOLDER.fullmatch(cell) for cell in columns[at])
    )
    evidence = len(list(islice(pure, needed)))

    digits = [first[at] for at in numbers]
    counting = any(digits == [str(n + base) for n in range(len(digits))] for base in (0, 1))
    # pandas numbers the columns of an array.
    if counting and len(digits) > 1 and not like_data and not coded:
        fractions = not any(cell.isdecimal() for at in numbers for cell in columns[at])
        unlike = not words and (fractions or not first[0])
        return True if evidence or unlike or len(digits) > CHANCE_COUNT else None
    if evidence:
        return True if evidence == needed else None
    odd = any(_are_typed(columns[at]) for at in names)
    if like_data:
        return None if odd or (not numbers and len(names) > len(like_data)) else False
    if not numbers:  # A file of one such row is refused for having no data.
        return (None if below else True) if names else False
    # Names can be numbers too, such as years or wavelengths beside the word "label".
    rising = len(digits) > 2 and all((len(a), a) < (len(b), b) for a, b in pairwise(digits))
    over_categories = any(min(Counter(columns[at]).values(), default=0) > 2 for at in names)
    return None if odd or over_categories or (rising and words and below) else False


def _is_typed(cell: str) -> bool:
    return (
        looks_numeric(cell)
        or cell.casefold() in FLAGS
        or bool(date_fields(cell) or WITH_UNIT.fullmatch(cell))
    )


def _are_typed(cells: list[str]) -> bool:
    return 2 * sum(map(_is_typed, cells[:SAMPLED_CELLS])) > len(cells[:SAMPLED_CELLS])


def _is_like(word: str, cells: list[str]) -> bool:
    """Whether a word recurs below, has the form of the codes below, or stands in for a value."""
    if word in cells or (
        word.casefold() in FLAGS and cells and {*map(str.casefold, cells)} <= FLAGS
    ):
        return True
    if (PLACEHOLDER.fullmatch(word) or date_fields(word)) and _are_typed(cells):
        return True
    form, cells = DIGITS.sub("0", word), cells[:SAMPLED_CELLS]
    start = form.partition("0")[0]
    alike = [cell for cell in cells if cell.startswith(start) and DIGITS.sub("0", cell) == form]
    return "0" in form and 2 * len(alike) > len(cells)

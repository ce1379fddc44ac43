"""Where the header and the rows are, in a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dksvd.errors import DksvdError
from dksvd.files.notation import is_missing, looks_numeric
from dksvd.files.reading import Reading
from dksvd.files.source import check_names, check_width

Record = tuple[int, list[str]]
"""A row's number and its cells."""

HEAD_ROWS = range(30, 1_000)
HEAD_CELLS = 2**16
INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
"""What pandas calls a row index that has no name."""


@dataclass(frozen=True)
class Layout:
    source: str
    names: tuple[str, ...]  # "" for a row index or an empty margin
    first_row: int
    unnamed: tuple[int, ...] = ()  # columns that must be empty

    def fitted(self, row: int, cells: list[str]) -> list[str]:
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
    size = 0
    for row, cells in filled(records):
        check_width(_extent(cells), source)
        head.append((row, [cell.strip() for cell in cells]))
        size += len(cells)
        if len(head) == HEAD_ROWS.stop or (len(head) >= HEAD_ROWS.start and size > HEAD_CELLS):
            break
    return head


def find_layout(head: list[Record], reading: Reading, source: str) -> Layout:
    if not head:
        raise DksvdError(f"{source} is empty.")
    codes = {entry.rpartition("=")[2].strip() for entry in reading.missing}
    rows = [["" if cell in codes or is_missing(cell) else cell for cell in row] for _, row in head]
    start = _title_rows([cells for _, cells in head])
    if reading.header is False:  # Only a line that cannot be a row is a title.
        start = next((at for at in range(start) if len(head[at][1]) > 1), start)
    elif start and _is_header(rows[start], rows[start + 1 :]) is False:
        start = 0
    row, first = head[start]
    header = reading.header
    if header is None:
        header = _is_header(rows[start], rows[start + 1 :])
    if header is None:
        raise DksvdError(
            f"{source}, row {row} could be column names or data. Give --header or --no-header."
        )
    if not header:
        width = _usual(len(cells) for _, cells in head[start:])
        width = min(width, max(_extent(cells) for _, cells in head[start:]))
        return Layout(source, tuple(str(place + 1) for place in range(width)), row)

    names = tuple("" if INDEX_NAME.fullmatch(name) else name for name in first[: _extent(first)])
    check_names(names, f"{source}, row {row}")
    # The first column in use may be a row index. Any other needs a name.
    margin = min(next(at for at, cell in enumerate(cells) if cell) for _, cells in head[start:])
    unnamed = tuple(at for at in range(margin + 1, len(names)) if not first[at])
    return Layout(source, names, row + 1, unnamed)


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
    """Whether a row holds names, or None if it could go either way. Missing cells are ""."""

    def column(place: int) -> list[str]:
        return [row[place] for row in below if place < len(row) and row[place] and row != first]

    def holds_numbers(place: int) -> bool:
        cells = column(place)
        return 2 * sum(map(looks_numeric, cells)) > len(cells)

    numbers = {place: cell for place, cell in enumerate(first) if looks_numeric(cell)}
    words = [place for place, cell in enumerate(first) if cell and place not in numbers]
    new = [place for place in words if first[place] not in column(place)]
    over_numbers = sum(map(holds_numbers, new))
    # Column names leave the site, so a row with any mark of data is not taken for them unasked.
    if over_numbers and over_numbers >= len(numbers):
        return None if numbers and len(new) < len(words) else True
    if len(new) < len(words):  # A word recurs in its column, as a category does.
        return None if not numbers and 2 * len(new) > len(words) else False
    if not numbers:
        gap = any(holds_numbers(place) for place in range(1, len(first)) if not first[place])
        # Above columns where nothing recurs, a row of new words is like any other.
        varied = all(len(set(cells)) == len(cells) > 8 for cells in map(column, words))
        return None if words and (gap or varied) else bool(words)

    digits = list(numbers.values())
    counting = any(digits == [str(n + base) for n in range(len(digits))] for base in (0, 1))
    if counting and len(digits) > 1:  # pandas numbers the columns of an array
        cells = (cell for place in numbers for cell in column(place))
        certain = words or len(digits) > 4 or not all(cell.isdecimal() for cell in cells)
        return True if certain else None
    # Names can be numbers too, such as years or wavelengths beside the word "label".
    rising = len(digits) > 2 and all((len(a), a) < (len(b), b) for a, b in pairwise(digits))
    over_categories = any(min(Counter(column(place)).values(), default=0) > 2 for place in new)
    return None if over_numbers or over_categories or (rising and words and below) else False

"""Blocks of cells become a Table: each column turns out to be numbers or text."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from dksvd.data.table import Table, Texts, largest_magnitude, value_key
from dksvd.errors import DksvdError
from dksvd.files.faults import refuse_totals, stray_text
from dksvd.files.notation import EXACT_BELOW, Notation, is_missing
from dksvd.files.reading import Reading
from dksvd.files.source import ALL_ROWS, Block, Source

FLOAT64_CELLS = 2**25
"""A larger table is float32, unless that would change an integer."""


class Column:
    """Reads one column's cells, under the file's notation and the owner's missing-value codes."""

    def __init__(self, notation: Notation, codes: Sequence[str]) -> None:
        self.notation = notation
        self.keys = {value_key(code) for code in codes}
        values = (notation.number(code.strip()) or _plain(code) for code in codes)
        self.missing_numbers = [value for value in values if value is not None]

    def value(self, text: str) -> float | None:
        """A stripped cell's number, NaN if it is missing, or None if it is text."""
        number = self.notation.number(text)
        if number is not None:
            return math.nan if number in self.missing_numbers else number
        missing = is_missing(text) or (self.keys and value_key(text) in self.keys)
        return math.nan if missing else None

    def complete(self, block: Block, place: int) -> bool:
        """Fills in the numbers that are not plainly written. False if a cell is text."""
        numbers = block.numbers[:, place]
        unread = np.flatnonzero(np.isnan(numbers))
        texts = block.cells(place, unread)
        values = {}
        for text in set(texts):
            values[text] = self.value(text.strip())
            if values[text] is None:
                return False
        numbers[unread] = [values[text] for text in texts]
        return True

    def without_missing(self, written: Texts) -> tuple[Texts, list[float | None]]:
        """The column without its missing values, and the number that each value spells."""
        values = [self.value(text) for text in written.values]
        kept = np.array([value is None or not math.isnan(value) for value in values], bool)
        return _only(written, kept), [v for v, keep in zip(values, kept, strict=True) if keep]


@dataclass
class _Found:
    """A text column while it is read."""

    places: dict[str, int] = field(default_factory=dict)
    codes: list[np.ndarray] = field(default_factory=list)

    def add(self, cells: Sequence[str]) -> None:
        places = self.places
        codes = {
            cell: places.setdefault(cell.strip(), len(places)) for cell in dict.fromkeys(cells)
        }
        self.codes.append(np.fromiter(map(codes.__getitem__, cells), np.int32, len(cells)))

    def texts(self) -> Texts:
        return Texts(np.concatenate(self.codes), tuple(self.places))


class Gatherer:
    """Reads a source, and remembers which columns have turned out to be text."""

    def __init__(self, source: Source, reading: Reading, as_written: Collection[int] = ()) -> None:
        self.source = source
        codes = reading.missing_codes(source.columns, source.name)
        self.columns = [Column(source.notation, own) for own in codes]
        self.as_written = set(as_written)
        self.text_places = set(as_written)
        self.needs_float64 = False
        self.named = [place for place, name in enumerate(source.columns) if name]
        if not self.named:
            raise DksvdError(f"{source.name} has no named column.")

    def whole(self) -> Table:
        table = self._table(self.source.blocks())
        if table is None:  # The first pass has learnt what each column needs.
            table = self._table(self.source.blocks())
        if table is None:
            raise DksvdError(f"{self.source.name} has no rows of data.")
        refuse_totals(table)
        return table

    def stream(self) -> Iterator[Table]:
        table = None
        for block in self.source.blocks():
            table = self._table([block])
            assert table is not None  # A first block is never stored wrongly.
            self.text_places -= {at for at in self.named if self.source.columns[at] in table.faults}
            yield table
        if table is None:
            raise DksvdError(f"{self.source.name} has no rows of data.")

    def _table(self, blocks: Iterable[Block]) -> Table | None:
        """None without rows, or if a later block shows that earlier ones were stored wrongly."""
        rows: list[np.ndarray] = []
        stale = False
        for block in blocks:
            self._read_numbers(block)
            if not rows:
                found = {place: _Found() for place in sorted(self.text_places)}
                places = [place for place in self.named if place not in found]
                numbers: np.ndarray = np.empty((0, len(places)))
            rows.append(np.asarray(block.rows))
            new = block.numbers[:, places] if len(places) < len(self.columns) else block.numbers
            self.needs_float64 = self.needs_float64 or not _fits_float32(new)
            narrowed = numbers.dtype == np.float32
            stale = len(found) < len(self.text_places) or (narrowed and self.needs_float64)
            if stale:
                continue
            if numbers.size + new.size > FLOAT64_CELLS and not self.needs_float64:
                numbers = numbers.astype(np.float32, copy=False)
            # Growing in place spares a second copy of the table.
            numbers.resize((len(numbers) + len(new), len(places)), refcheck=False)
            numbers[-len(new) :] = new
            for place, column in found.items():
                column.add(block.cells(place, ALL_ROWS))
        if stale or not rows:
            return None
        return self._finished(numbers, places, found, np.concatenate(rows))

    def _read_numbers(self, block: Block) -> None:
        """Completes the block's numbers, and notes the columns that hold text."""
        numbers = block.numbers
        if largest_magnitude(numbers) >= EXACT_BELOW:
            numbers[np.abs(numbers) >= EXACT_BELOW] = np.nan
        unread = np.isnan(numbers).any(axis=0)
        for place in self.named:
            if place in self.text_places:
                continue
            column, values = self.columns[place], numbers[:, place]
            if unread[place] and not column.complete(block, place):
                self.text_places.add(place)
            elif column.missing_numbers:
                values[np.isin(values, column.missing_numbers)] = np.nan

    def _finished(
        self, numbers: np.ndarray, places: list[int], found: dict[int, _Found], rows: np.ndarray
    ) -> Table:
        names = self.source.columns
        texts, faults = {}, {}
        for place, cells in found.items():
            name = names[place]
            if place in self.as_written:
                written = cells.texts()
                texts[name] = _only(written, np.array([bool(text) for text in written.values]))
                continue
            texts[name], values = self.columns[place].without_missing(cells.texts())
            if fault := stray_text(texts[name], values):
                row, cause = fault
                faults[name] = f"{self.source.name}, row {rows[row]}, column {name!r}: {cause}"
        number_names = tuple(names[place] for place in places)
        order = tuple(names[place] for place in self.named)
        return Table(self.source.name, numbers, number_names, texts, order=order, faults=faults)


def _plain(code: str) -> float | None:
    """A code on the command line may have a point, whatever the file's mark."""
    return Notation(".").number(code.strip())


def _only(column: Texts, kept: np.ndarray) -> Texts:
    """The column with all other values missing."""
    places = np.where(kept, np.cumsum(kept) - 1, -1).astype(np.int32)
    values = tuple(value for value, keep in zip(column.values, kept, strict=True) if keep)
    return Texts(np.append(places, np.int32(-1))[column.codes], values)


def _fits_float32(numbers: np.ndarray) -> bool:
    if largest_magnitude(numbers) <= 2**24:
        return True
    large = numbers[np.abs(numbers) > 2**24]
    with np.errstate(over="ignore"):
        return bool((large.astype(np.float32) == large).all())

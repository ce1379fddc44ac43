"""Arrow batches become a Table. Every format is read through here."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice

import numpy as np

from dksvd.base.errors import DksvdError
from dksvd.data.table import DATE, DATE_UNITS, Table, Texts, Written, largest_magnitude
from dksvd.files import casts
from dksvd.files.cells import Measured, Stray, interpret, refuse_totals
from dksvd.files.dates import date_fields, seconds
from dksvd.files.notation import EXACT_BELOW, MissingCodes, Notation, settle
from dksvd.files.reading import Reading, codes_by_column
from dksvd.files.source import Array, Batch, RowNumbers, Source, check_length
from dksvd.files.spill import Matrix, NeedsFloat64, Spool


class _NeedsText(Exception):
    """A column of a number type holds infinity, or an integer that float64 would change."""


class Gatherer:
    """Arrow casts the plain columns as batches arrive. The others are interpreted at the end."""

    def __init__(self, source: Source, reading: Reading, narrow: bool = True) -> None:
        self.source, self.narrow = source, narrow
        self.named = [place for place, name in enumerate(source.columns) if name]
        if not self.named:
            raise DksvdError(f"{source.name} has no named column.")
        check_length(source.length, source.name)
        self.codes = codes_by_column(reading.missing, source.columns, source.name)
        self.real = codes_by_column(reading.not_missing, source.columns, source.name)
        self.date_order: dict[int, str | None] = dict.fromkeys(self.named, reading.dates)
        self.as_text: set[int] = set()
        known = Notation(reading.decimal, True) if reading.decimal else source.notation
        self.settled = known is not None
        self._use(known or Notation(source.usual_mark))

    def whole(self) -> Table:
        while True:
            with suppress(_NeedsText):
                try:
                    table = self._table(self.source.batches(), self.source.length)
                except NeedsFloat64:
                    self.narrow = False
                    continue
                refuse_totals(table)
                return table

    def stream(self) -> Iterator[Table]:
        table = None
        for batch in self.source.batches():
            try:
                table = self._table([batch])
            except _NeedsText:
                table = self._table([batch])
            yield table
        if table is None:
            raise DksvdError(f"{self.source.name} has no rows of data.")

    def _use(self, notation: Notation) -> None:
        self.notation = notation
        shared = cache(lambda codes, real: MissingCodes(codes, real, notation))
        self.missing: list[MissingCodes] = list(map(shared, self.codes, self.real))

    def _settle(self, columns: list[Array]) -> None:
        """The decimal mark is decided once, at the first batch where it matters."""
        marked = casts.marked_numbers(columns)
        if (first := next(marked, None)) is not None:
            everywhere = (casts.marked_numbers(batch.columns) for batch in self.source.batches())
            found = settle(chain([first], marked)) or settle(chain.from_iterable(everywhere))
            self.settled = True
            self._use(found or self.notation)

    def _table(self, batches: Iterable[Batch], length: int = 0) -> Table:
        rows: list[RowNumbers] = []
        spool = Spool()
        for batch in batches:
            check_length(batch.rows[-1], self.source.name)
            columns = {at: batch.columns[at] for at in self.named}
            if not self.settled:
                self._settle(list(columns.values()))
            columns |= {at: casts.as_strings(columns[at]) for at in self.as_text}
            if not rows:
                worded = [at for at in self.named if not casts.is_number(columns[at].type)]
                units = {at: DATE for at in worded if casts.is_date(columns[at].type)}
                casters = {at: casts.Caster() for at in worded if at not in units}
                plain, failed = self.named, set[int]()
            cast = {}
            for at in (at for at in plain if at not in failed):
                if (numbers := self._cast(at, columns[at], casters.get(at))) is None:
                    failed.add(at)
                else:
                    cast[at] = numbers
            if any(at not in casters for at in failed):
                self.as_text |= failed - casters.keys()
                raise _NeedsText
            if not rows:
                plain = [at for at in plain if at not in failed]
                matrix = Matrix(np.float64, self.narrow, length * len(plain))
            rows.append(batch.rows)
            blank = np.zeros(len(batch.rows))
            matrix.append([cast.get(at, blank) for at in plain], len(blank))
            spool.append([columns[at] for at in worded])
        if not rows:
            raise DksvdError(f"{self.source.name} has no rows of data.")
        units |= {at: DATE for at in casters if casters[at].unit == DATE and at not in failed}
        parts = dict(zip(worded, zip(*spool.finish(), strict=True), strict=True))
        return self._finished(matrix, plain, parts, sorted(failed), units, rows)

    def _cast(self, at: int, column: Array, caster: casts.Caster | None) -> np.ndarray | None:
        numbers = caster.cast(column, self.missing[at]) if caster else casts.as_numbers(column)
        if numbers is None or largest_magnitude(numbers) >= EXACT_BELOW:
            return None
        dates = caster.unit == DATE if caster else casts.is_date(column.type)
        return self._without_codes(at, numbers, dates)

    def _without_codes(self, at: int, numbers: np.ndarray, dates: bool) -> np.ndarray:
        if not self.codes[at]:
            return numbers
        codes = list(self.missing[at].numbers)
        for fields in filter(None, map(date_fields, self.missing[at].codes if dates else ())):
            with suppress(ValueError):
                codes.append(seconds(fields, self.date_order[at]))
        return np.where(np.isin(numbers, codes), np.nan, numbers)

    def _finished(
        self,
        matrix: Matrix,
        plain: list[int],
        parts: dict[int, tuple[Array, ...]],
        uncast: list[int],
        units: dict[int, str],
        rows: list[RowNumbers],
    ) -> Table:
        names, length = self.source.columns, sum(map(len, rows))
        texts: dict[int, Texts] = {}
        late: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # each code's number, and the codes
        faults = {}
        for at in uncast:
            column = casts.as_texts(parts[at], self.missing[at], length * len(self.named))
            found = interpret(column, self.notation, self.date_order[at])
            if isinstance(found, Measured):
                numbers, dates = np.array([*found.numbers, np.nan]), found.unit in DATE_UNITS
                late[at] = self._without_codes(at, numbers, dates), column.codes
                units[at] = found.unit
                if dates and found.unit != DATE:  # Later blocks of a stream keep this order.
                    self.date_order[at] = found.unit
                continue
            texts[at] = column
            if isinstance(found, Stray):
                index = int(np.argmax(column.codes == found.place))
                row = next(islice(chain.from_iterable(rows), index, None))
                where = f"{self.source.name}, row {row}, column {names[at]!r}"
                faults[names[at]] = f"{where}: {found.cause}"

        places = [at for at in self.named if at not in texts]
        if late or places != plain:
            first, matrix, start = matrix, Matrix(np.float64, self.narrow, length * len(places)), 0
            for block, size in zip(first.blocks(), first.lengths, strict=True):
                known = dict(zip(plain, block, strict=True))
                for at, (numbers, codes) in late.items():
                    known[at] = numbers[codes[start : start + size]]
                matrix.append([known[at] for at in places], size)
                start += size
        by_name, cells = {names[at]: part for at, part in parts.items()}, length * len(self.named)
        return Table(
            self.source.name,
            matrix.finish(),
            tuple(names[at] for at in places),
            {names[at]: column for at, column in texts.items()},
            order=tuple(names[at] for at in self.named),
            faults=faults,
            units={names[at]: unit for at, unit in units.items() if unit},
            written=Written(by_name, lambda name: casts.as_texts(by_name[name], {""}, cells)),
        )

"""Arrow batches become a Table. Every format is read through here."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice

import numpy as np

from dksvd.base.errors import DksvdError
from dksvd.data.table import DATE, DATE_UNITS, Table, Texts, Written, largest_magnitude
from dksvd.files import casts
from dksvd.files.cells import Measured, Stray, interpret, refuse_totals
from dksvd.files.dates import date_fields, seconds
from dksvd.files.notation import EXACT_BELOW, MissingCodes, Notation, looks_numeric, settle
from dksvd.files.reading import Reading, codes_by_column
from dksvd.files.source import Array, Batch, RowNumbers, Source, check_length
from dksvd.files.spill import Matrix, NeedsFloat64, Spool


class _NeedsText(Exception):
    """A column of a number type holds infinity, or an integer that float64 would change."""


@dataclass
class _Plan:
    """What the first batch shows of each column. Columns are known by their places."""

    rows: dict[int, int] = field(default_factory=dict)  # a cast column's row in a block of numbers
    groups: dict[casts.Caster | None, list[int]] = field(default_factory=dict)  # None if typed
    dates: set[int] = field(default_factory=set)
    worded: list[int] = field(default_factory=list)  # the columns whose text is kept
    uncast: set[int] = field(default_factory=set)  # Grows when a later batch cannot be cast.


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
        if (first := next(filter(looks_numeric, marked), None)) is not None:
            everywhere = (casts.marked_numbers(batch.columns) for batch in self.source.batches())
            found = settle(chain([first], marked)) or settle(chain.from_iterable(everywhere))
            self.settled = True
            self._use(found or self.notation)

    def _table(self, batches: Iterable[Batch], length: int = 0) -> Table:
        rows: list[RowNumbers] = []
        spool = Spool()
        for numbers, columns in batches:
            check_length(numbers[-1], self.source.name)
            if not self.settled:
                self._settle([columns[at] for at in self.named])
            columns = [
                casts.as_strings(c) if at in self.as_text else c for at, c in enumerate(columns)
            ]
            if not rows:
                plan = self._plan(columns)
                matrix = Matrix(np.float64, len(plan.rows), length, self.narrow)
            rows.append(numbers)
            matrix.append(self._cast(plan, columns, matrix.next_block(len(numbers))))
            spool.append(
                [
                    casts.encoded(columns[at]) if at in plan.uncast else columns[at]
                    for at in plan.worded
                ]
            )
        if not rows:
            raise DksvdError(f"{self.source.name} has no rows of data.")
        parts = dict(zip(plan.worded, zip(*spool.finish(), strict=True), strict=True))
        return self._finished(plan, matrix.finish(), parts, rows)

    def _plan(self, columns: list[Array]) -> _Plan:
        plan, casters = _Plan(), cache(lambda kind, _: casts.Caster(kind))
        for at in self.named:
            stored = columns[at]
            if not casts.is_number(stored):
                plan.worded.append(at)
            if casts.is_number(stored) or casts.is_date(stored):
                kind, caster = DATE if casts.is_date(stored) else casts.NUMBER, None
            elif (kind := casts.likely_kind(columns[at], self.missing[at])) == casts.WORDS:
                plan.uncast.add(at)
                continue
            else:
                caster = casters(kind, self.missing[at])
            plan.groups.setdefault(caster, []).append(at)
            plan.rows[at] = len(plan.rows)
            if kind == DATE:
                plan.dates.add(at)
        return plan

    def _cast(self, plan: _Plan, columns: list[Array], block: np.ndarray) -> np.ndarray:
        for caster, group in plan.groups.items():
            if not (places := [at for at in group if at not in plan.uncast]):
                continue
            own = [columns[at] for at in places]
            cast = (
                caster.cast(own, self.missing[places[0]]) if caster else map(casts.as_numbers, own)
            )
            for at, numbers in zip(places, cast, strict=True):
                if numbers is None:
                    plan.uncast.add(at)
                else:
                    block[plan.rows[at]] = self._without_codes(at, numbers, at in plan.dates)
        block[[plan.rows[at] for at in plan.uncast if at in plan.rows]] = 0
        if largest_magnitude(block) >= EXACT_BELOW:
            inexact = {
                at for at, row in plan.rows.items() if largest_magnitude(block[row]) >= EXACT_BELOW
            }
            plan.uncast |= inexact
            if typed := inexact.intersection(plan.groups.get(None, ())):
                self.as_text |= typed
                raise _NeedsText
        return block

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
        plan: _Plan,
        numbers: np.ndarray,
        parts: dict[int, tuple[Array, ...]],
        rows: list[RowNumbers],
    ) -> Table:
        names, cells = self.source.columns, len(numbers) * len(self.named)
        units = dict.fromkeys(plan.dates - plan.uncast, DATE)
        texts: dict[int, Texts] = {}
        late: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # each code's number, and the codes
        faults = {}
        for at in sorted(plan.uncast):
            column = casts.as_texts(parts[at], self.missing[at], cells)
            found = interpret(column, self.notation, self.date_order[at])
            if isinstance(found, Measured):
                values, dates = np.array([*found.numbers, np.nan]), found.unit in DATE_UNITS
                late[at] = self._without_codes(at, values, dates), column.codes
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
        if late or places != list(plan.rows):
            matrix = Matrix(np.float64, len(places), len(numbers), self.narrow)
            for size in map(len, rows):
                span, block = slice(matrix.length, matrix.length + size), matrix.next_block(size)
                for row, at in enumerate(places):
                    block[row] = (
                        late[at][0][late[at][1][span]]
                        if at in late
                        else numbers[span, plan.rows[at]]
                    )
                matrix.append(block)
            numbers = matrix.finish()
        by_name = {names[at]: part for at, part in parts.items()}
        return Table(
            self.source.name,
            numbers,
            tuple(names[at] for at in places),
            {names[at]: column for at, column in texts.items()},
            order=tuple(names[at] for at in self.named),
            faults=faults,
            units={names[at]: unit for at, unit in units.items() if unit},
            written=Written(by_name, lambda name: casts.as_texts(by_name[name], {""}, cells)),
        )

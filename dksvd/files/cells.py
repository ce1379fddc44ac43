"""What a column of text turns out to be: numbers, amounts, dates, categories, or a mistake."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dksvd.base.errors import DksvdError
from dksvd.data.table import DATE, Table, Texts, name_key
from dksvd.files.dates import date_fields, order_shown, seconds
from dksvd.files.notation import Notation, looks_numeric

INFINITY = re.compile(r"[-+]?(inf|infinity|∞)", re.IGNORECASE)
MEASURE = re.compile(rf"\d|^{INFINITY.pattern}$", re.IGNORECASE)
TOTALS = frozenset({"total", "totals", "grand total", "sum"})
WITH_UNIT = re.compile(r"[-+]?[\d.,]+\s[^\d\s]{1,6}")
MEASURED_VALUES = 10
"""So many distinct numbers mark a measurement. Fewer may be categories, such as "36 months"."""

LETTERED_CODE, MIN_LETTERED_CODES = re.compile(r"[A-Z]\d{2,}(\.\d+)?"), 3
"""So many distinct values such as V57 are no slips, so the numbers beside them are codes too."""

SAMPLED_ROWS = 2_000
"""So many rows, spread evenly, tell a column of measurements from a column of words."""


class Measured(NamedTuple):
    numbers: list[float]  # for each distinct value
    unit: str  # as in Table.units, or ""


class Stray(NamedTuple):
    place: int  # of the value that keeps the column from being numbers
    cause: str


def interpret(column: Texts, notation: Notation, order: str | None) -> Measured | Stray | None:
    """None for a column of words. `order` is that of day and month, if it is known."""
    values = column.values
    if not values:
        return Measured([], "")
    if not any(map(MEASURE.search, values)):
        return None
    dates = _mostly(column, dates=True)
    found = _dates(values, order) if dates else _amounts(values, notation)
    if isinstance(found, Measured) or dates:
        return found
    codes = sum(map(bool, map(LETTERED_CODE.fullmatch, values))) >= MIN_LETTERED_CODES
    return found if not codes and _mostly(column, dates=False) else None


def _amounts(values: Sequence[str], notation: Notation) -> Measured | Stray:
    numbers, unit = [], None
    for place, text in enumerate(values):
        if (amount := notation.amount(text)) is None:
            return Stray(place, _cause(text))
        if unit not in (None, amount[1]):
            return Stray(place, f"{text!r} and {values[0]!r} differ in unit. Use one throughout.")
        numbers.append(amount[0])
        unit = amount[1]
    return Measured(numbers, unit or "")


def _dates(values: Sequence[str], order: str | None) -> Measured | Stray:
    parts = [date_fields(text) for text in values]
    order = order or next(filter(None, map(order_shown, filter(None, parts))), None)
    numbers = []
    for place, fields in enumerate(parts):
        try:
            if fields is None:
                raise ValueError("is not a date. Mend it, or declare it missing with --missing.")
            numbers.append(seconds(fields, order))
        except ValueError as error:
            return Stray(place, f"{_shown(values[place])} {error}")
    return Measured(numbers, order or DATE)


def _mostly(column: Texts, dates: bool) -> bool:
    """Whether most rows, or nearly all distinct values, look like dates or else like numbers."""
    sample = column.codes[:: max(1, len(column.codes) // SAMPLED_ROWS)]
    held, counts = np.unique(sample[sample >= 0], return_counts=True)
    if not len(held):
        held, counts = np.zeros(1, int), np.ones(1, int)
    texts, units = [column.values[code] for code in held], len(column.values) >= MEASURED_VALUES
    like = np.array([bool(date_fields(t)) if dates else _is_amount(t, units) for t in texts])
    words = ~like & np.array([dates or not INFINITY.fullmatch(text) for text in texts])
    if dates or words.any():
        most_rows = counts[like].sum() > counts[words].sum()
        return bool(most_rows or like.sum() >= MEASURED_VALUES * words.sum())
    return True


def _is_amount(text: str, units: bool) -> bool:
    if text.isdecimal():  # Digits too long for a float are a record number.
        return Notation(None).number(text) is not None
    return looks_numeric(text) or bool(units and WITH_UNIT.fullmatch(text))


def _shown(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "…")


def _cause(text: str) -> str:
    shown = _shown(text)
    if looks_numeric(text) and re.fullmatch(r"[^\d(]*\d*[.,][\d.,]+[^\d)-]*", text):
        return f"the decimal mark of {shown} is in doubt. Use one mark and name it with --decimal."
    if not text.isdecimal() and _is_amount(text, units=True):
        return f"{shown} is not a plain number. Remove the unit, or write a minus in front."
    kind = "finite number" if INFINITY.fullmatch(text) else "number"
    return f"{shown} is not a {kind}. Mend it, or declare it missing with --missing."


def refuse_totals(table: Table) -> None:
    """A row of sums under a sheet would pass for one more sample."""
    first = table.texts.get(table.order[0])
    if first is None or (last := first.codes[-1]) < 0:
        return
    word = first.values[last]
    if name_key(word).rstrip(":") in TOTALS and not (first.codes[:-1] == last).any():
        raise DksvdError(f"{table.source}: the last row starts with {word!r}. Remove the totals.")

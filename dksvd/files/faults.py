"""Text that does not belong in a table of measurements."""

import re

import numpy as np

from dksvd.data.table import Table, Texts, name_key
from dksvd.errors import DksvdError
from dksvd.files.notation import looks_numeric

INFINITIES = frozenset({"inf", "infinity", "∞"})
TOTALS = frozenset({"total", "totals", "grand total", "sum"})
WITH_UNIT = re.compile(r"[-+]?[\d.,]+\s[^\d\s]{1,6}")
MEASURED_VALUES = 10
"""So many distinct numbers mark a measurement. Fewer may be categories, such as "36 months"."""


def stray_text(column: Texts, values: list[float | None]) -> tuple[int, str] | None:
    """The first row that keeps a column of mostly numbers from being numbers, and the cause.

    `values` has the number that each of the column's values spells, or None.
    """
    unread = np.array([value is None for value in values], bool)
    if not unread.any():
        return None
    units = len(values) >= MEASURED_VALUES
    numeric = ~unread | np.array([_is_amount(text, units) for text in column.values])
    words = ~numeric & np.array([not _is_infinite(text) for text in column.values])
    counts = np.bincount(column.codes + 1, minlength=len(values) + 1)[1:]
    most_rows = counts[numeric].sum() > counts[words].sum()
    if not most_rows and numeric.sum() < MEASURED_VALUES * words.sum():
        return None
    stray = int(np.argmax(unread))
    return int(np.argmax(column.codes == stray)), _cause(column.values[stray])


def refuse_totals(table: Table) -> None:
    """A row of sums under a sheet would pass for one more sample."""
    first = table.texts.get(table.order[0])
    if first is None or first.codes[-1] < 0 or (first.codes[:-1] == first.codes[-1]).any():
        return
    if name_key(word := first.values[first.codes[-1]]).rstrip(":") in TOTALS:
        raise DksvdError(f"{table.source}: the last row starts with {word!r}. Remove the totals.")


def _is_amount(text: str, units: bool) -> bool:
    # Digits too long for a float are a record number.
    if text[:1].isalpha() or text.isdecimal():
        return False
    return looks_numeric(text) or bool(units and WITH_UNIT.fullmatch(text))


def _is_infinite(text: str) -> bool:
    return text.casefold().lstrip("+-") in INFINITIES


def _cause(text: str) -> str:
    shown = repr(text if len(text) <= 40 else text[:40] + "…")
    if looks_numeric(text) and re.fullmatch(r"[-+]?\d*[.,][\d.,]+", text):
        return f"the decimal mark of {shown} is in doubt. Use one mark and name it with --decimal."
    if _is_amount(text, units=True):
        return f"{shown} is not a plain number. Remove the unit, or write a minus in front."
    kind = "finite number" if _is_infinite(text) else "number"
    return f"{shown} is not a {kind}. Mend it, or declare it missing with --missing."

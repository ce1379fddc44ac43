"""How numbers, amounts and missing values are written."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from dksvd.data.table import MISSING_WORDS, code_values, value_key

EXACT_BELOW = 2**53
"""Float64 holds every integer below this."""

VOTES = 400
"""So many cells that read only one way settle a file's decimal mark."""

OTHER_MARK = {".": ",", ",": "."}
CURRENCY = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺₪₦฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr\.?|zł"
AMOUNT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+−])?(?:(?P<before>{CURRENCY})\s*)?(?P<inner>\()?"
    rf"(?P<digits>[-+−]?[\d.,][\d.,'’\s]*?)\s*(?P<after>{CURRENCY}|%)?(?P<close>\))?"
)
"""A number with a currency or a per cent sign. Ledgers put a negative one in brackets."""


def _pattern(mark: str, groups: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{groups}'’ \u00a0\u202f])\d{{3}}(?:(?P=group)\d{{3}})*"
    digits = rf"(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)"
    return re.compile(rf"[-+−]?{digits}(?:[eE][-+]?\d+)?", re.ASCII)


PATTERNS = {
    (mark, grouped): _pattern(mark or r"\0", OTHER_MARK[mark] if mark and grouped else "")
    for mark in (".", ",", None)
    for grouped in (False, True)
}
POINT, COMMA = PATTERNS[".", True], PATTERNS[",", True]


@dataclass(frozen=True)
class Notation:
    mark: str | None  # the decimal mark; None where nothing tells
    grouped: bool = False  # whether the other mark is known to group thousands

    def number(self, text: str, exponent: str = "") -> float | None:
        """The value of a stripped cell, or None if it has none that float64 keeps."""
        if not (match := PATTERNS[self.mark, self.grouped].fullmatch(text)):
            return None
        plain = text.replace(match["group"] or " ", "").replace(",", ".").replace("−", "-")
        value = float(plain + exponent)
        if abs(value) >= EXACT_BELOW and (math.isinf(value) or plain.lstrip("+-").isdecimal()):
            return None
        return value

    def amount(self, text: str) -> tuple[float, str] | None:
        """A number and its unit, which is "" for a plain one. 5% is 0.05, as in a workbook."""
        if (number := self.number(text)) is not None:
            return number, ""
        match = AMOUNT.fullmatch(text)
        if not match or bool(match["before"]) == bool(match["after"]):
            return None
        unit, bracket = match["before"] or match["after"], match["open"] or match["inner"]
        digits = "-" * bool(bracket) + (match["sign"] or "") + match["digits"]
        number = self.number(digits, "e-2" if unit == "%" else "")
        return None if number is None or bool(bracket) != bool(match["close"]) else (number, unit)


class MissingCodes:
    """What stands for a missing value in one column."""

    def __init__(self, codes: Sequence[str], real: Sequence[str], notation: Notation) -> None:
        self.codes, self.notation = [code.strip() for code in codes], notation
        self.words = MISSING_WORDS - {word.strip().casefold() for word in real} | {""}
        self.keys = set(map(value_key, codes))
        # A code on the command line may have a point, whatever the file's mark.
        numbers = (notation.number(code) or Notation(".").number(code) for code in self.codes)
        self.numbers = code_values(number for number in numbers if number is not None)

    def __contains__(self, text: str) -> bool:
        if text.casefold() in self.words:
            return True
        return bool(self.keys) and (
            value_key(text) in self.keys or self.notation.number(text) in self.numbers
        )


def _digits(text: str) -> str:
    if text[:1].isdigit() and text[-1].isdigit():
        return text
    return match["digits"] if (match := AMOUNT.fullmatch(text)) else text


def looks_numeric(text: str) -> bool:
    """Whether a stripped cell is a number in any notation, or an amount such as 5% or (5)."""
    text = _digits(text.removesuffix("-"))
    return bool(POINT.fullmatch(text) or COMMA.fullmatch(text))


def settle(cells: Iterable[str]) -> Notation | None:
    """The notation of the first cells that read only one way, if there are any."""
    marked = (_digits(cell.strip()) for cell in cells if "." in cell or "," in cell)
    readings = ((bool(POINT.fullmatch(cell)), bool(COMMA.fullmatch(cell))) for cell in marked)
    points = list(islice((point for point, comma in readings if point != comma), VOTES))
    if not points:
        return None
    return Notation("." if 2 * sum(points) >= len(points) else ",", len(set(points)) == 1)

"""How numbers and missing values are written."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})
EXACT_BELOW = 2**53
"""Float64 holds every integer below this."""

VOTES = 1_000
OTHER_MARK = {".": ",", ",": "."}
SIGNS = "%$€£¥()- \u00a0\u202f"
"""What spreadsheets and ledgers put around a number."""


def _pattern(mark: str, groups: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{groups}'’ \u00a0\u202f])\d{{3}}(?:(?P=group)\d{{3}})*"
    digits = rf"(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)"
    return re.compile(rf"[-+−]?{digits}(?:[eE][-+]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class Notation:
    mark: str | None  # the decimal mark; None where nothing tells
    grouped: bool = False  # whether the other mark is known to group thousands

    def number(self, text: str) -> float | None:
        """The value of a stripped cell, or None if it has none that float64 keeps."""
        match = None if text[:1].isalpha() else PATTERNS[self].fullmatch(text)
        if not match:
            return None
        plain = text.replace(match["group"] or " ", "").replace(",", ".").replace("−", "-")
        value = float(plain)
        if abs(value) >= EXACT_BELOW and (math.isinf(value) or plain.lstrip("+-").isdecimal()):
            return None
        return value

    def for_casting(self, text: str) -> str:
        """Cells with a point as their mark, and spoilt where SQL's cast is too lenient."""
        text = text.replace("_", "x")
        if "+" in text:  # one character is found many times faster than two
            text = text.replace("+-", "x")
        if self.mark != ".":
            text = text.replace(".", "x")
        return text.replace(",", ".") if self.mark == "," else text


PATTERNS = {
    Notation(mark, grouped): _pattern(mark or r"\0", OTHER_MARK[mark] if mark and grouped else "")
    for mark in (".", ",", None)
    for grouped in (False, True)
}
POINT, COMMA = PATTERNS[Notation(".", True)], PATTERNS[Notation(",", True)]


def is_missing(text: str) -> bool:
    return text.casefold() in MISSING


def looks_numeric(text: str) -> bool:
    """Whether a stripped cell is a number in any notation, or an amount such as 5% or (5)."""
    text = text.strip(SIGNS)
    return bool(POINT.fullmatch(text) or COMMA.fullmatch(text))


def settle(decimal: str | None, blocks: Iterable[Iterable[str]], usual: str | None) -> Notation:
    """The owner's mark, or that of the first block with cells that read only one way."""
    if decimal:
        return Notation(decimal, True)
    for cells in blocks:
        marked = (cell.strip() for cell in cells if "." in cell or "," in cell)
        readings = ((bool(POINT.fullmatch(cell)), bool(COMMA.fullmatch(cell))) for cell in marked)
        points = list(islice((point for point, comma in readings if point != comma), VOTES))
        if points:
            return Notation("." if 2 * sum(points) >= len(points) else ",", len(set(points)) == 1)
    return Notation(usual)

"""The CSV file that `predict` writes."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from dksvd.storage import replacing

FORMULA = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠]\s*\S")
PLAIN_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
"""Some spreadsheets split at semicolons and tabs too, which could start a formula."""


def write_predictions(
    path: str | Path, header: Sequence[str], blocks: Iterable[Sequence[np.ndarray]]
) -> None:
    """Each block is a list of columns. The file appears whole or not at all."""
    with (
        replacing(Path(path)) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as out,
    ):
        out.write(",".join(map(_cell, header)) + "\n")
        for block in blocks:
            forms, columns = zip(*map(_prepared, block), strict=True)
            line = ",".join(forms) + "\n"
            # An empty line would not count as a row.
            lines = (line % row if row != ("",) else '""\n' for row in zip(*columns, strict=True))
            out.write("".join(lines))


def _prepared(column: np.ndarray) -> tuple[str, list]:
    """A column's format, and the values for it."""
    column = np.asarray(column)
    values = column.tolist()
    if column.dtype.kind != "f":
        cells = {value: _cell(str(value)) for value in set(values)}
        return "%s", [cells[value] for value in values]
    form = "%.7g" if column.itemsize <= 4 else "%.15g"
    if np.isnan(column).any():
        return "%s", ["" if math.isnan(value) else form % value for value in values]
    return form, values


def _cell(text: str) -> str:
    if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text

"""The CSV file that `predict` writes."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import orjson

from dksvd.base.storage import replacing

FORMULA = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠]\s*\S")
PLAIN_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
"""Some spreadsheets split at semicolons and tabs too, which could start a formula."""


def write_predictions(
    path: str | Path,
    header: Sequence[str],
    blocks: Iterable[tuple[Sequence[np.ndarray], np.ndarray]],
) -> None:
    """Each block is columns of text, and probabilities. The file appears whole or not at all."""
    with (
        replacing(Path(path)) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as out,
    ):
        out.write(",".join(map(csv_cell, header)) + "\n")
        for texts, probabilities in blocks:
            rows = zip(*map(_cells, texts), _lines(probabilities), strict=True)
            out.write("\n".join(map(",".join, rows)) + "\n")


def _lines(numbers: np.ndarray) -> list[str]:
    """Each row with commas between. JSON's writer makes no Python object for each number."""
    text = orjson.dumps(numbers.astype(np.float32, order="C"), option=orjson.OPT_SERIALIZE_NUMPY)
    return text.decode()[2:-2].split("],[")


def _cells(column: np.ndarray) -> Iterable[str]:
    values = column.tolist()
    return map({value: csv_cell(value) for value in set(values)}.__getitem__, values)


def csv_cell(text: str) -> str:
    if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text

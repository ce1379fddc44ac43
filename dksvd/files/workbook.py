"""A sheet of a workbook, through Calamine."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from dksvd.data.table import name_key
from dksvd.errors import DksvdError
from dksvd.files import source
from dksvd.files.layout import Layout, Record, find_layout, head_of
from dksvd.files.notation import settle
from dksvd.files.reading import Reading
from dksvd.files.source import Block, Source


def open_workbook(path: Path, reading: Reading) -> Source:
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheet = _sheet(book, reading.sheet, path.name)
    except CalamineError as error:
        raise DksvdError(
            f"{path.name} is not a readable workbook ({error}). Save it again without a password."
        ) from None
    head = head_of(_records(sheet), path.name) if sheet.height else []
    layout = find_layout(head, reading, path.name)
    texts = (cell for cells in sheet.iter_rows() for cell in cells if isinstance(cell, str))
    notation = settle(reading.decimal, [texts], ".")
    return Source(path.name, layout.names, notation, lambda: _blocks(sheet, layout))


def _sheet(book: CalamineWorkbook, wanted: str | None, name: str) -> CalamineSheet:
    """The sheet asked for, or the only visible one that can hold a table."""
    if wanted is None:
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = [book.get_sheet_by_name(title, load_merged_cells=False) for title in shown]
        sheets = [sheet for sheet in sheets if sheet.height] or sheets[:1]
        sheets = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1] or sheets
    else:
        titles = [title for title in book.sheet_names if name_key(title) == name_key(wanted)]
        sheets = [book.get_sheet_by_name(title, load_merged_cells=False) for title in titles]
    if len(sheets) != 1:
        titles = [repr(title) for title in book.sheet_names]
        raise DksvdError(f"{name} has the sheets {', '.join(titles)}. Choose one with --sheet.")
    return sheets[0]


def _text(cell: Any) -> str:
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _records(sheet: CalamineSheet) -> Iterator[Record]:
    return ((row, list(map(_text, cells))) for row, cells in enumerate(sheet.iter_rows(), 1))


def _blocks(sheet: CalamineSheet, layout: Layout) -> Iterator[Block]:
    body = islice(enumerate(sheet.iter_rows(), 1), layout.first_row - 1, None)
    rows = ((row, cells) for row, cells in body if any(str(cell).strip() for cell in cells))
    while batch := list(islice(rows, max(1, source.BLOCK_CELLS // sheet.width))):
        yield _block(batch, layout)


def _block(batch: list[tuple[int, list[Any]]], layout: Layout) -> Block:
    width = len(layout.names)
    texts = np.array([layout.fitted(row, list(map(_text, cells))) for row, cells in batch], object)
    numbers = [
        [cell if type(cell) in (int, float) else math.nan for cell in cells[:width]]
        for _, cells in batch
    ]
    rows = [row for row, _ in batch]
    return Block(
        rows, np.array(numbers, float), lambda place, picked: texts[picked, place].tolist()
    )

"""A sheet of a workbook, through Calamine."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from dksvd.base import limits
from dksvd.base.errors import DksvdError
from dksvd.data.table import name_key
from dksvd.files.layout import filled, find_layout, head_of
from dksvd.files.notation import Notation, settle
from dksvd.files.reading import Reading
from dksvd.files.source import Array, Batch, Source

FILLED_CELL = re.compile(rb""" r=["']([A-Z]{1,3})(\d+)["'][^<>/]*><(?!/)""")
SCANNED_AT_ONCE = 2**22
SMALL_SHEET, CELLS_A_VALUE = 2**21, 100
"""A larger sheet with fewer values than one in so many cells has a stray one far out."""


def open_workbook(path: Path, reading: Reading) -> Source:
    try:
        _check_size(path, reading.sheet)
        with CalamineWorkbook.from_path(path) as book:
            sheet = _sheet(book, reading.sheet, path.name)
    except (CalamineError, zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
        raise DksvdError(
            f"{path.name} is not a readable workbook ({error}). Save it again without a password."
        ) from None
    values = list(sheet.iter_rows()) if sheet.height else []
    records = [(row, list(map(_text, cells))) for row, cells in enumerate(values, 1)]
    layout = find_layout(head_of(records, path.name), reading, path.name)
    body = filled(islice(records, layout.first_row - 1, None))
    rows = [row for row, cells in body if layout.fitted(row, cells)]
    texts = (cell for row in rows for cell in values[row - 1] if isinstance(cell, str))
    notation = (
        Notation(reading.decimal, True) if reading.decimal else settle(texts) or Notation(".")
    )

    def batches() -> Iterator[Batch]:
        if rows:
            columns = islice(
                zip(*(values[row - 1] for row in rows), strict=True), len(layout.names)
            )
            yield Batch(rows, [_column(cells, notation.mark or ".") for cells in columns])

    return Source(path.name, layout.names, batches, notation=notation)


def _check_size(path: Path, wanted: str | None) -> None:
    """Calamine makes room for every cell up to the farthest, so that is found beforehand."""
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise DksvdError(
                f"{path.name} is too large unpacked; the limit is "
                f"{limits.MAX_WORKBOOK_BYTES:,} bytes. Save the table as CSV or Parquet."
            )
        for title, member in _members(archive, wanted):
            count, height, last = 0, 0, b""
            with archive.open(member) as xml:
                rest = b""
                while chunk := xml.read(SCANNED_AT_ONCE):
                    cells, rest = FILLED_CELL.findall(rest + chunk), chunk[-256:]
                    count += len(cells)
                    height = max([height, *map(int, {row for _, row in cells})])
                    last = max({last, *(c for c, _ in cells)}, key=lambda c: (len(c), c))
            area = height * sum((letter - 64) * 26**n for n, letter in enumerate(last[::-1]))
            allowed = min(limits.MAX_SHEET_CELLS, max(SMALL_SHEET, CELLS_A_VALUE * count))
            if area > allowed:
                raise DksvdError(
                    f"{path.name}: sheet {title!r} reaches to {last.decode()}{height}, which makes "
                    f"{area:,} cells; its limit is {allowed:,}. Delete any stray cell, or save "
                    "the table as CSV."
                )


def _members(archive: zipfile.ZipFile, wanted: str | None) -> Iterator[tuple[str, str]]:
    """The title and the file of each sheet that will be loaded."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.attrib["Target"] for link in links}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        title, shown = sheet.attrib["name"], sheet.get("state", "visible") == "visible"
        if shown if wanted is None else name_key(title) == name_key(wanted):
            for target in (targets[v] for key, v in sheet.items() if key.endswith("}id")):
                yield title, target[1:] if target.startswith("/") else f"xl/{target}"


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


def _text(cell: Any, mark: str = ".") -> str:
    return repr(cell).removesuffix(".0").replace(".", mark) if type(cell) is float else str(cell)


def _column(cells: Sequence[Any], mark: str) -> Array:
    if all(type(cell) is float or cell == "" for cell in cells):
        return pa.array([None if cell == "" else cell for cell in cells], pa.float64())
    return pa.array([_text(cell, mark) for cell in cells], pa.string())

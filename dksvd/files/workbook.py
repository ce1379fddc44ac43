"""A sheet of a workbook, through Calamine."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from dksvd.base import limits
from dksvd.base.errors import DksvdError
from dksvd.data.table import name_key
from dksvd.files import source
from dksvd.files.layout import Record, filled, find_layout, head_of
from dksvd.files.notation import Notation, settle
from dksvd.files.reading import Reading
from dksvd.files.source import Batch, Source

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
    layout = find_layout(head_of(_records(sheet, "."), path.name), reading, path.name)
    texts = (cell for cells in sheet.iter_rows() for cell in cells if isinstance(cell, str))
    mark = reading.decimal
    notation = Notation(mark, True) if mark else settle(texts) or Notation(".")

    def batches() -> Iterator[Batch]:
        body = filled(islice(_records(sheet, notation.mark or "."), layout.first_row - 1, None))
        while records := list(islice(body, max(1, source.BLOCK_CELLS // sheet.width))):
            yield layout.batch(records)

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


def _records(sheet: CalamineSheet, mark: str) -> Iterator[Record]:
    """Numbers are written out in full, with the mark of those that the sheet holds as text."""

    def text(cell: object) -> str:
        return (
            repr(cell).removesuffix(".0").replace(".", mark) if type(cell) is float else str(cell)
        )

    rows = sheet.iter_rows() if sheet.height else ()
    return ((row, list(map(text, cells))) for row, cells in enumerate(rows, 1))

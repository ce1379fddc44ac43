"""A user's file, folder or database as a Table. Each reader is imported only when needed."""

import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dksvd.base.errors import DksvdError
from dksvd.data.table import Table, find_place
from dksvd.files import image_folders, source
from dksvd.files.arrays import holds_own_test, read_npz
from dksvd.files.locations import Location, is_url
from dksvd.files.reading import Reading

if TYPE_CHECKING:
    from dksvd.files.gather import Gatherer

__all__ = ["Reading", "read_own_test", "read_table", "stream_table"]

Part = Literal["train", "test"]
AS_FOUND = Reading()
SQLITE = b"SQLite format 3\0"
OTHER_FORMATS = {
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\0": "a Stata file",
    rb"\$FL[23]": "an SPSS file",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}LIB": "a SAS file",
    rb"RD[XA][23]\n|X\n\0\0\0[\x02\x03]": "an R data file",
    rb"PK\x03\x04": "a ZIP archive, or a workbook or .npz file without its extension",
    rb"\xd0\xcf\x11\xe0": "an Office file",
    rb"ARROW1|\x89HDF|\x93NUMPY|%PDF|.{8}DUCK\W": "not a text file",
}
"""How files begin that would otherwise be taken for text in another encoding."""


def read_table(location: Location, reading: Reading = AS_FOUND, part: Part = "train") -> Table:
    """All rows. `part` matters only to an .npz file with x_train and x_test."""
    if _is_npz(location, reading):
        return read_npz(Path(location), reading, part)
    if is_images(location):
        table, reading, root = _listed(Path(location), reading)
        return with_any_features(table, reading, root)
    return with_any_features(_gatherer(location, reading).whole(), reading, _root(location))


def read_own_test(location: Location, reading: Reading = AS_FOUND) -> Table | None:
    """The test rows that an .npz file brings along, if any."""
    if _is_npz(location, reading) and holds_own_test(Path(location)):
        return read_npz(Path(location), reading, "test")
    return None


def stream_table(location: Location, reading: Reading = AS_FOUND) -> Iterator[Table]:
    """The rows in blocks of bounded size, in order. Each block's columns are judged afresh."""
    if _is_npz(location, reading):
        table = read_npz(Path(location), reading, "test")
        step = max(1, source.BLOCK_CELLS // len(table.number_names))
        return (table.take(slice(at, at + step)) for at in range(0, len(table), step))
    if is_images(location):  # Features that outgrow the memory are mapped from the disk.
        return iter([read_table(location, reading)])
    blocks = _gatherer(location, reading).stream()
    return (with_any_features(block, reading, _root(location)) for block in blocks)


def is_images(location: Location) -> bool:
    return not is_url(location) and image_folders.holds_images(Path(location))


def _listed(path: Path, reading: Reading) -> tuple[Table, Reading, Path]:
    if reading.query or reading.text:
        raise DksvdError(f"{path} holds images, and --query and --text work on tables.")
    table, root = image_folders.list_images(path)
    if reading.expected is None:
        image_folders.require_class_folders(table)
    elif not (trained := reading.model_encoder) or trained.kind != "image":
        raise DksvdError(f"{path} holds images, but the model was not trained on image files.")
    return table, reading.model_copy(update={"image": image_folders.IMAGE_COLUMN}), root


def _root(location: Location) -> Path:
    """Where a table's paths to images start."""
    return Path() if is_url(location) else Path(location).parent


def with_any_features(table: Table, reading: Reading, root: Path) -> Table:
    if reading.text or reading.image or reading.model_encoder:
        from dksvd.files.features import with_features

        return with_features(table, reading, root)
    if reading.encoder:
        raise DksvdError("--encoder needs --text COLUMN, --image COLUMN or a folder of images.")
    return table


def _is_npz(location: Location, reading: Reading) -> bool:
    if is_url(location) or Path(location).suffix.lower() != ".npz":
        return False
    if reading.query:
        raise DksvdError("--query works on tables and databases, not on an .npz file.")
    if reading.encoder or reading.text or reading.image:
        raise DksvdError("An encoder reads tables and image files, not an .npz file.")
    _first_bytes(Path(location))
    return True


def _first_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            return b""
        if path.exists() and not path.is_file():  # A pipe could not be read twice.
            raise DksvdError(f"{path} is not a file. Give the path of one data file.")
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise DksvdError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"\x1f\x8b"):
        with suppress(OSError, EOFError, zlib.error), gzip.open(path) as unpacked:
            return unpacked.read(32)
    return start


def _gatherer(location: Location, reading: Reading) -> "Gatherer":
    from dksvd.files.gather import Gatherer

    start = b"" if is_url(location) else _first_bytes(Path(location))
    if is_url(location) or start.startswith(SQLITE):
        from dksvd.files.databases import open_database

        url = str(location) if is_url(location) else f"sqlite:///{location}"
        return Gatherer(open_database(url, reading.query), reading)
    file = _file(Path(location), start, reading)
    if not reading.query:
        return Gatherer(file, reading)
    from dksvd.files.queries import open_query

    # A code holds in the file, so that the query sees NULL, and in the query's result.
    before = _for_columns(reading, file.columns)
    result = open_query(Gatherer(file, before, narrow=False).whole(), reading.query)
    return Gatherer(result, _for_columns(reading, result.columns, before))


def _for_columns(reading: Reading, names: Sequence[str], used: Reading | None = None) -> Reading:
    """Without the codes for other columns. One that was not `used` stays, to be reported."""

    def kept(option: str) -> tuple[str, ...]:
        return tuple(
            entry
            for entry in getattr(reading, option)
            if "=" not in entry
            or find_place(names, entry.rpartition("=")[0], by_position=False) is not None
            or (used and entry not in getattr(used, option))
        )

    return reading.model_copy(update={name: kept(name) for name in ("missing", "not_missing")})


def _file(path: Path, start: bytes, reading: Reading) -> source.Source:
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (".parquet", ".pq") or start.startswith(b"PAR1\x15"):
        from dksvd.files.parquet import open_parquet

        return open_parquet(path)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        from dksvd.files.workbook import open_workbook

        return open_workbook(path, reading)
    for signature, kind in OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise DksvdError(f"{path.name} is {kind}. Export its table as CSV or Parquet.")
    from dksvd.files.delimited import open_delimited

    return open_delimited(path, reading)

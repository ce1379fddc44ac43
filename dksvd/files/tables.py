"""A user's file as a Table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from dksvd.data.table import Table
from dksvd.errors import DksvdError
from dksvd.files.arrays import holds_own_test, read_npz, stream_npz
from dksvd.files.gather import Gatherer
from dksvd.files.reading import Reading, place_of
from dksvd.files.source import Source

__all__ = ["Reading", "read_own_test", "read_table", "stream_table"]

Part = Literal["train", "test"]
AS_FOUND = Reading()


def read_table(path: str | Path, reading: Reading = AS_FOUND, part: Part = "train") -> Table:
    """The whole file. `part` matters only to an .npz file with x_train and x_test."""
    path = _readable(path)
    if _is_npz(path):
        return read_npz(path, reading, part)
    return Gatherer(_source(path, reading), reading).whole()


def read_own_test(path: str | Path, reading: Reading = AS_FOUND) -> Table | None:
    """The test rows that an .npz file brings along, if any."""
    path = _readable(path)
    return read_npz(path, reading, "test") if _is_npz(path) and holds_own_test(path) else None


def stream_table(
    path: str | Path, reading: Reading = AS_FOUND, as_text: Sequence[str] = (), part: Part = "test"
) -> Iterator[Table]:
    """The file in blocks of bounded size, in order.

    The columns in `as_text` come in `texts` as written, and only their empty cells are missing.
    Any other column is text from the first block that shows it to be, except that stray text
    among numbers is a fault of its own block alone.
    """
    path = _readable(path)
    if _is_npz(path):
        return stream_npz(path, reading, part, as_text)
    source = _source(path, reading)
    places = [place_of(column, source.columns, source.name) for column in as_text]
    return Gatherer(source, reading, places).stream()


def _readable(given: str | Path) -> Path:
    path = Path(given)
    try:
        if path.exists() and not path.is_file():  # A pipe could not be read twice.
            raise DksvdError(f"{path} is not a file. Give the path of one data file.")
        path.open("rb").close()
    except OSError as error:
        raise DksvdError(f"Cannot read {path}: {error.strerror}.") from None
    return path


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _source(path: Path, reading: Reading) -> Source:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        from dksvd.files.parquet import open_parquet

        return open_parquet(path, reading)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        from dksvd.files.workbook import open_workbook

        return open_workbook(path, reading)
    from dksvd.files.delimited import open_delimited

    return open_delimited(path, reading)

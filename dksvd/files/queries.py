"""An owner's SQL over a file, run by DuckDB. The file's rows are the table `data`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import duckdb
import numpy as np
import pyarrow as pa

from dksvd.base.errors import DksvdError
from dksvd.data.columns import written_texts
from dksvd.data.table import DATE_UNITS, Table, Texts
from dksvd.files import source
from dksvd.files.source import Array, Source

LEADING_ZERO = re.compile(r"0\d")
SETTINGS: dict = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}


def open_query(table: Table, query: str) -> Source:
    rows, name = _Rows(table), f"the query on {table.source}"
    with _database(rows, name) as database:
        if [s.type for s in database.extract_statements(query)] != [duckdb.StatementType.SELECT]:
            raise DksvdError("--query must be one SELECT, such as 'select * from data'.")
        names = database.sql(query).columns

    def batches() -> Iterator[list[Array]]:
        with _database(rows, name) as database:
            step = max(1, source.BLOCK_CELLS // len(names))
            yield from (batch.columns for batch in database.sql(query).to_arrow_reader(step))

    return Source(name, source.checked_names(names, name), lambda: source.numbered(batches()))


@contextmanager
def _database(rows: "_Rows", name: str) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with duckdb.connect(config=SETTINGS) as database:
            database.execute("set enable_progress_bar = false")
            database.register("data", rows)
            yield database
    except (duckdb.Error, OSError, pa.ArrowException) as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())
        raise DksvdError(f"Cannot run {name}, whose table is called data: {cause}") from None


class _Rows:
    """A table as an Arrow stream that starts afresh for each scan, since a query may need two."""

    def __init__(self, table: Table) -> None:
        self.table = table
        places = {name: place for place, name in enumerate(table.number_names)}
        self.columns = {name: _column(table, name, places.get(name)) for name in table.order}

    def _batch(self, rows: slice) -> pa.RecordBatch:
        return pa.record_batch({name: part(rows) for name, part in self.columns.items()})

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        step = max(1, source.BLOCK_CELLS // len(self.columns))
        batches = (self._batch(slice(at, at + step)) for at in range(0, len(self.table), step))
        reader = pa.RecordBatchReader.from_batches(self._batch(slice(0)).schema, batches)
        return reader.__arrow_c_stream__(requested_schema)


def _column(table: Table, name: str, place: int | None) -> Callable[[slice], Array]:
    unit = table.units.get(name)
    if place is None or (not unit and name in table.written and _are_codes(table, name, place)):
        texts: Texts = written_texts(table, name)
        values = pa.array(texts.values, pa.string())
        return lambda rows: values.take(pa.array(texts.codes[rows], mask=texts.codes[rows] < 0))
    numbers = table.numbers[:, place]
    if unit in DATE_UNITS:
        stamps = pa.timestamp("us")
        return lambda rows: _array(np.round(numbers[rows] * 1e6), pa.int64()).view(stamps)
    whole = not np.nan_to_num(numbers % 1).any() and not (np.abs(numbers) > 2**53).any()
    return lambda rows: _array(numbers[rows], pa.int64() if whole else pa.float64())


def _array(numbers: np.ndarray, kind: pa.DataType) -> Array:
    return pa.array(numbers, mask=np.isnan(numbers)).cast(kind, safe=False)


def _are_codes(table: Table, name: str, place: int) -> bool:
    """Numbers such as 010, or 250.1 beside 250.10, stay text, or the query would merge them."""
    values, numbers = written_texts(table, name).values, table.numbers[:, place]
    distinct = len(np.unique(numbers[~np.isnan(numbers)]))
    return any(map(LEADING_ZERO.match, values)) or len(values) > distinct

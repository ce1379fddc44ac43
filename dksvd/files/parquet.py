"""A Parquet file, through DuckDB."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

import duckdb

from dksvd.errors import DksvdError
from dksvd.files import source
from dksvd.files.layout import INDEX_NAME
from dksvd.files.notation import settle
from dksvd.files.reading import Reading
from dksvd.files.source import Block, Source

NUMBER_TYPES = ("INT", "INTEGER", "FLOAT", "DOUBLE")
FILE = "read_parquet($path, hive_partitioning = false)"
NUMBERED = "read_parquet($path, hive_partitioning = false, file_row_number = true)"
BLOCKS_A_QUERY = 8
"""Each query opens the file again and skips to its rows, so it pays to fetch more at once."""


def open_parquet(path: Path, reading: Reading) -> Source:
    literal = {"path": glob.escape(str(path.absolute()))}
    with _database(path) as database:
        # The schema has the names as written, where a query would rename duplicates.
        schema = database.execute("select name, num_children from parquet_schema($path)", literal)
        names, nested = [], 0
        for name, children in schema.fetchall()[1:]:
            if not nested:
                names.append("" if INDEX_NAME.fullmatch(name) else name.strip())
            nested = max(nested - 1, 0) + (children or 0)
        source.check_names(names, path.name)
        described = database.execute(f"describe from {FILE}", literal).fetchall()
        [(length,)] = database.execute(f"select count(*) from {FILE}", literal).fetchall()
    numeric = [
        kind.endswith(NUMBER_TYPES) or kind.startswith("DECIMAL") for _, kind, *_ in described
    ]
    picks = ", ".join(
        f"#{place}{'' if number else '::varchar'} as c{place}"
        for place, number in enumerate(numeric, 1)
    )
    query = f"select {picks} from {NUMBERED} where file_row_number between $start and $stop - 1"

    def blocks() -> Iterator[Block]:
        step = max(1, source.BLOCK_CELLS * BLOCKS_A_QUERY // len(names))
        with _database(path) as database:
            for start in range(0, length, step):
                found = database.execute(query, {**literal, "start": start, "stop": start + step})
                yield source.typed_block(start, list(found.fetchnumpy().values()))

    texts = [place for place, number in enumerate(numeric) if not number]
    first = islice(blocks(), 1 if texts else 0)
    cells = (block.cells(place, source.ALL_ROWS) for block in first for place in texts)
    notation = settle(reading.decimal, [chain.from_iterable(cells)], ".")
    return Source(path.name, tuple(names), notation, blocks)


@contextmanager
def _database(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with source.connect() as database:
            yield database
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise DksvdError(
            f"{path.name} is not a readable Parquet file ({cause}). Export it again."
        ) from None

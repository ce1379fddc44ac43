"""The rows of a query to SQLite or PostgreSQL, through ADBC."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dksvd.base.errors import DksvdError
from dksvd.files import source
from dksvd.files.locations import short_name
from dksvd.files.source import Array, Source

SECRET = re.compile(r"://[^/]*:.*@|[?&][^=&]*(password|secret|pwd)[^=&]*=", re.IGNORECASE)
CONNECT_SECONDS = 10


def open_database(url: str, query: str | None) -> Source:
    scheme, _, rest = url.partition("://")
    driver = {"postgres": "postgresql"}.get(scheme.lower(), scheme.lower())
    name = short_name(url)
    if driver not in ("sqlite", "postgresql"):
        raise DksvdError("A data URL must start with sqlite:/// or postgresql://.")
    if driver == "postgresql" and SECRET.search(unquote(url)):
        raise DksvdError(
            "The database URL holds a password, which other users of this machine could see. "
            "Remove it, and set PGPASSWORD or use ~/.pgpass."
        )
    if not query:
        raise DksvdError(f"{name} is a database. Give --query, such as 'select * from patients'.")
    query = query.strip().rstrip(";")
    if driver == "sqlite":
        if not (file := Path(rest.removeprefix("/")).absolute()).is_file():
            raise DksvdError(
                f"There is no file {file}. A URL with an absolute path has four slashes."
            )
        address = f"{file.as_uri()}?mode=ro"
    else:
        wait = "" if "connect_timeout=" in rest else f"connect_timeout={CONNECT_SECONDS}"
        address = f"postgresql://{rest}{'&' if '?' in rest else '?'}{wait}".rstrip("&")

    with _cursor(driver, address, name) as cursor:
        cursor.execute(f"select * from (\n{query}\n) as chosen limit 0")
        names = cursor.fetch_arrow_table().schema.names
    picks = ", ".join(map(_sqlite_text, names)) if driver == "sqlite" else "*"
    step = max(1, source.BLOCK_CELLS // max(1, len(names)))

    def batches() -> Iterator[list[Array]]:
        with _cursor(driver, address, name) as cursor:
            if driver == "sqlite":
                cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": str(step)})
            cursor.execute(f"select {picks} from (\n{query}\n) as chosen")
            yield from (batch.columns for batch in cursor.fetch_record_batch())

    return Source(name, source.checked_names(names, name), lambda: source.numbered(batches()))


def _sqlite_text(name: str) -> str:
    """SQLite types cells, not columns. The driver would guess from the first rows, and round."""
    column = '"' + name.replace('"', '""') + '"'
    rounded = f"typeof({column}) = 'real' and cast(cast({column} as text) as real) != {column}"
    return f"iif({rounded}, printf('%!.17g', {column}), coalesce(cast({column} as text), ''))"


@contextmanager
def _cursor(driver: str, address: str, name: str) -> Iterator[Any]:
    try:
        dbapi = import_module(f"adbc_driver_{driver}.dbapi")
    except ImportError:
        raise DksvdError("To read a database: pip install 'cloud-dksvd[databases]'") from None
    try:
        with dbapi.connect(address) as connection, connection.cursor() as cursor:
            if driver == "postgresql":
                cursor.execute("set transaction read only")
            yield cursor
    except (dbapi.Error, OSError, ValueError) as error:
        raise DksvdError(f"Cannot read {name}: {' '.join(str(error).split())}") from None

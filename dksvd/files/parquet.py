"""A Parquet file, or a folder of them with Hive partitions, as Spark writes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from dksvd.base.errors import DksvdError
from dksvd.files import source
from dksvd.files.locations import parts_of
from dksvd.files.source import Array, Source

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
BUFFER_BYTES = 2**16
"""Without a buffer, a column's whole row group is read at once, however large it is."""

BLOCKS_A_BATCH = 4


def open_parquet(path: Path) -> Source:
    if not (parts := parts_of(path)):
        raise DksvdError(f"{path} holds no Parquet files.")
    keys = {part: _partition(part, path) for part in parts}
    footers, schemas = {}, []
    for part in parts:
        with _explained(part), _open(part) as file:
            footers[part], own = file.metadata, file.schema_arrow
        source.checked_names(own.names, part.name)
        schemas.append(own)
        if odd := {*own.names, *keys[part]} ^ {*schemas[0].names, *keys[parts[0]]}:
            raise DksvdError(
                f"{path.name}: only one of {parts[0].relative_to(path)} and "
                f"{part.relative_to(path)} has the column {min(odd)!r}. Write the folder again."
            )
    with _explained(path):
        schema = pa.unify_schemas(schemas, promote_options="permissive") if parts[1:] else own
    names = [*schema.names, *(key for key in keys[parts[0]] if key not in schema.names)]
    columns = source.checked_names(names, path.name)
    texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    step = max(1, source.block_cells(len(names)) * BLOCKS_A_BATCH // max(1, len(names)))

    def batches() -> Iterator[list[Array]]:
        for part in parts:
            with (
                _explained(part),
                _open(
                    part,
                    metadata=footers[part],
                    read_dictionary=texts,
                    buffer_size=BUFFER_BYTES,
                    pre_buffer=False,
                ) as file,
            ):
                for batch in file.iter_batches(step):
                    if not path.is_dir():
                        yield batch.columns
                        continue
                    found = [_conformed(batch[field.name], field.type) for field in schema]
                    values = (pa.scalar(keys[part][k], pa.string()) for k in names[len(found) :])
                    yield found + [pa.repeat(value, len(batch)) for value in values]

    length = sum(footer.num_rows for footer in footers.values())
    return Source(
        path.name, columns, lambda: source.ahead(source.numbered(batches())), length=length
    )


def _open(part: Path, **options: object) -> pq.ParquetFile:
    """Spark's timestamps would overflow in nanoseconds, at dates such as 9999-12-31."""
    return pq.ParquetFile(part, coerce_int96_timestamp_unit="us", **options)


def _partition(part: Path, root: Path) -> dict[str, str | None]:
    """The columns that folders such as year=2024 stand for."""
    pairs = (name.split("=", 1) for name in part.relative_to(root).parts[:-1] if "=" in name)
    return {unquote(key): None if text == HIVE_NULL else unquote(text) for key, text in pairs}


def _conformed(column: Array, kind: pa.DataType) -> Array:
    return column if pa.types.is_dictionary(column.type) else column.cast(kind)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise DksvdError(
            f"{path.name} is not readable as Parquet ({cause}). Export it again."
        ) from None

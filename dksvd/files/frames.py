"""What callers of the Python API give, as a Table. pandas is not imported."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dksvd.base.errors import DksvdError
from dksvd.data.table import (
    ARRAY_LABEL,
    Table,
    Texts,
    largest_magnitude,
    name_key,
    table_from_arrays,
)
from dksvd.files.arrays import checked_labels
from dksvd.files.reading import Reading
from dksvd.files.source import Array, Source, checked_names, numbered

NAME = "the data frame"
NOT_A_PATH = "must be rows, not a path: read the file first, as with pandas.read_csv"


def as_table(x: Any, y: Any, source: str = "x", allow_empty: bool = False) -> Table:
    """From an array or a data frame, and labels or None."""
    if hasattr(x, "columns"):
        return replace(table_from_frame(x, y), source=source)
    if isinstance(x, str | Path):
        raise DksvdError(f"{source} {NOT_A_PATH}")
    x = np.asarray(x)
    if not 2 <= x.ndim <= 4 or x.dtype.kind not in "biuf" or not (x.size or allow_empty):
        raise DksvdError(f"{source} must be rows or images of numbers, not {x.dtype} {x.shape}")
    if x.dtype.kind == "f" and np.isinf(largest_magnitude(x)):
        raise DksvdError(f"{source} holds infinity; a missing value is NaN")
    labels = None if y is None else checked_labels(_filled(y), len(x), f"{source}'s y")
    return table_from_arrays(x, labels, source)


def table_from_frame(frame: Any, y: Any = None) -> Table:
    """Cells are read as a file's would be, so a model takes a frame and its CSV alike."""
    if not frame.size:
        raise DksvdError(f"The data frame is empty: its shape is {frame.shape}.")
    from dksvd.files.gather import Gatherer

    columns = [_arrow(column) for _, column in frame.items()]
    source = Source(NAME, checked_names(frame.columns, NAME), lambda: numbered([columns]))
    return with_labels(Gatherer(source, Reading()).whole(), y)


def with_labels(table: Table, y: Any) -> Table:
    label = ARRAY_LABEL
    while label in map(name_key, table.order):  # A feature may be called y too.
        label += "_"
    if y is None:
        return replace(table, label=label)
    labels = checked_labels(_filled(y), len(table), ARRAY_LABEL)
    texts = {**table.texts, label: Texts.of(labels)}
    return replace(table, texts=texts, label=label, order=(*table.order, label))


def _arrow(column: Any) -> Array:
    import pyarrow as pa

    absent = column.isna().to_numpy()
    if column.dtype.kind in "iuf":
        kind = getattr(column.dtype, "numpy_dtype", None) or column.to_numpy().dtype
        return pa.array(column.to_numpy(kind, na_value=0), mask=absent)
    if column.dtype.kind == "M" and isinstance(column.dtype, np.dtype):
        return pa.array(column.to_numpy(), mask=absent)
    return pa.array(list(map(str, column.to_numpy(object))), pa.string(), mask=absent)


def _filled(y: Any) -> np.ndarray:
    """Labels held as Python objects become strings, with "" where missing."""
    labels = np.asarray(y)
    if labels.dtype.kind == "U" and not isinstance(y, np.ndarray):
        labels = np.array(y, object)  # or a NaN in a list would become the class "nan"
    if labels.dtype.kind != "O":
        return labels
    # Only NaN differs from itself, and pandas' NA answers with neither True nor False.
    missing = [
        cell is None or not isinstance(same := cell == cell, bool | np.bool_) or not same
        for cell in labels.flat
    ]
    return np.where(np.reshape(missing, labels.shape), "", labels).astype(str)

"""A pandas data frame as a Table, without importing pandas."""

from dataclasses import replace
from typing import Any

import numpy as np

from dksvd.data.arrays import checked_labels
from dksvd.data.gather import Gatherer
from dksvd.data.notation import Notation
from dksvd.data.reading import Reading
from dksvd.data.source import Source, check_names, typed_block
from dksvd.data.table import ARRAY_LABEL, Table, Texts, name_key
from dksvd.errors import DksvdError

NAME = "the data frame"


def table_from_frame(frame: Any, y: Any = None) -> Table:
    """Cells are read as a file's would be, so a model takes a frame and its CSV alike."""
    if not frame.size:
        raise DksvdError(f"The data frame is empty: its shape is {frame.shape}.")
    names = tuple(str(name).strip() for name in frame.columns)
    check_names(names, NAME)
    block = typed_block(0, [_masked(column) for _, column in frame.items()])
    table = Gatherer(Source(NAME, names, Notation("."), lambda: iter([block])), Reading()).whole()

    label = ARRAY_LABEL
    while label in map(name_key, names):  # A feature may be called y too.
        label += "_"
    if y is None:
        return replace(table, label=label)
    labels = checked_labels(_filled(y), len(table), ARRAY_LABEL)
    texts = {**table.texts, label: Texts.of(labels)}
    return replace(table, texts=texts, label=label, order=(*table.order, label))


def _masked(column: Any) -> np.ndarray:
    if column.dtype.kind in "iuf":
        kind = getattr(column.dtype, "numpy_dtype", None) or column.to_numpy().dtype
        values = column.to_numpy(kind, na_value=0)
    else:
        values = column.to_numpy(object)
    return np.ma.array(values, mask=column.isna().to_numpy())


def _filled(y: Any) -> np.ndarray:
    """Labels held as Python objects become strings, with "" where missing."""
    labels = np.asarray(y)
    if labels.dtype.kind != "O":
        return labels
    missing = y.isna() if hasattr(y, "isna") else [cell is None or cell != cell for cell in y]
    return np.where(missing, "", labels).astype(str)

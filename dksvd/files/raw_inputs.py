"""Texts and images that callers of the Python API give, as a Table of their features."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from dksvd.base.errors import DksvdError
from dksvd.data.table import Table, Texts
from dksvd.files.features import with_features
from dksvd.files.frames import NOT_A_PATH, as_table, with_labels
from dksvd.files.gather import Gatherer
from dksvd.files.image_folders import SUFFIXES
from dksvd.files.reading import Reading
from dksvd.files.source import Source, numbered
from dksvd.files.tables import is_images, read_table, with_any_features


def as_encoded_table(x: Any, y: Any, reading: Reading, source: str = "x") -> Table:
    """x is a folder of images, a data frame, or a sequence of texts, images or their paths."""
    expected = reading.model_encoder
    if isinstance(x, str | Path):
        if y is None and (not expected or expected.kind == "image") and is_images(x):
            return read_table(x, reading)
        if os.path.isfile(x):  # noqa: PTH113  (Path.is_file raises for a long text)
            raise DksvdError(f"{source} {NOT_A_PATH}")
        raise DksvdError(
            f"{source} must be a list, even of one text, or a folder of images without a y"
        )
    if isinstance(x, Table) and x.encoder:
        if expected and x.encoder.sha256 != expected.sha256:
            raise DksvdError(f"{x.source} was read with {x.encoder}, not with {expected}.")
        return x
    if isinstance(x, Table) or hasattr(x, "columns"):
        table = x if isinstance(x, Table) else as_table(x, y, source)
        return with_any_features(table, reading, Path())
    if not (items := list(x)):
        raise DksvdError(f"{source} is empty")
    if np.ndim(items[0]) == 1 and expected:  # These are features already.
        return as_table(x, y, source)
    return _from_items(items, y, reading, source)


def _from_items(items: list[Any], y: Any, reading: Reading, source: str) -> Table:
    expected, in_memory = reading.model_encoder, np.ndim(items[0]) > 1
    pictured = in_memory or reading.image or Path(str(items[0])).suffix.lower() in SUFFIXES
    kind = expected.kind if expected else "image" if pictured and not reading.text else "text"
    column = expected.column if expected else reading.text or reading.image or kind
    if not (expected or reading.text):
        if kind == "text" and not reading.encoder:
            raise DksvdError(f"{source} holds texts, which need an encoder")
        reading = reading.model_copy(update={kind: column})
    try:
        if in_memory and kind == "image":
            images = {str(place): _as_image(item) for place, item in enumerate(items)}
            texts = {column: Texts(np.arange(len(items)), tuple(images))}
            table = Table(source, np.empty((len(items), 0)), (), texts, order=(column,))
        else:
            cells = [str(item) if isinstance(item, Path) else item for item in items]
            array = pa.array(cells, pa.string(), from_pandas=True)
            listed = Source(source, (column,), lambda: numbered([[array]]))
            table = next(Gatherer(listed, Reading()).stream())
    except (TypeError, pa.ArrowInvalid):
        wanted = "strings" if kind == "text" else "paths, PIL images or uint8 arrays"
        raise DksvdError(f"{source} must hold {wanted}") from None
    return with_features(with_labels(table, y), reading, images if in_memory else Path())


def _as_image(item: Any) -> Image.Image:
    return item if isinstance(item, Image.Image) else Image.fromarray(np.asarray(item))

"""Replacing a table's column of text, or of paths to images, with features."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL.Image import Image

from dksvd.base.errors import DksvdError
from dksvd.data.alignment import align
from dksvd.data.columns import column_names, written_texts
from dksvd.data.encoder import CHANNELS, Encoder
from dksvd.data.table import Table, Texts, Written, find_place, name_key
from dksvd.encoders.cache import FeatureCache, make_folder, open_cache
from dksvd.encoders.encoding import Pretrained, Resizer, encode
from dksvd.encoders.weights import chosen_weights, recorded_weights
from dksvd.files.reading import Reading, place_of
from dksvd.files.source import BLOCK_CELLS
from dksvd.files.spill import Matrix

DEFAULT_SIDE = 32  # The patch dictionary pools on a 6×6 grid, so it gains little from more.


def with_features(table: Table, reading: Reading, images: Path | Mapping[str, Image]) -> Table:
    """images is the folder from which relative paths start, or has the image of each cell.

    The column stays in its place, but empty, so that no text or file name can reach a job.
    """
    expected = reading.model_encoder
    kind = expected.kind if expected else "text" if reading.text else "image"
    column = _column(table, reading)
    cells = written_texts(table, column)
    if not cells.values and not expected:
        raise DksvdError(f"{table.source}: column {column!r} is empty.")
    if reading.cache:
        make_folder(reading.cache)
    network = _network(kind, reading.encoder, reading.image_size, reading.cache, expected)
    items = cells.values if kind == "text" else (_image(images, cell) for cell in cells.values)

    with open_cache(reading.cache, network.key) as cache:
        with reading.progress() as report:
            keys = encode(items, network, cache, lambda done: report(done, len(cells.values)))
        width = expected.width if expected and not keys else len(cache[keys[0]])
        encoder = Encoder(kind=kind, column=column, width=width, **network.identity)
        if taken := {*encoder.features} & {*map(name_key, column_names(table))}:
            raise DksvdError(f"{table.source}: column {min(taken)!r} needs another name.")
        numbers = _joined(table, column, cells.codes, keys, cache, width)

    kept = [name for name in table.written if name != column]
    written = Written(kept, table.written.__getitem__)
    if expected:  # Predictions may be asked to copy the column.
        written = Written([*kept, column], lambda n: cells if n == column else table.written[n])
    return replace(
        table,
        numbers=numbers,
        number_names=(*(name for name in table.number_names if name != column), *encoder.features),
        texts=table.texts | {column: Texts(np.full(len(table), -1, np.int32), ())},
        image_shape=None if encoder.sha256 else (encoder.side, encoder.side, CHANNELS),
        order=(*column_names(table), *encoder.features),
        faults={name: fault for name, fault in table.faults.items() if name != column},
        units={name: unit for name, unit in table.units.items() if name != column},
        written=written,
        encoder=encoder,
    )


def _column(table: Table, reading: Reading) -> str:
    names = column_names(table)
    if given := reading.text or reading.image:
        return names[place_of(given, names, table.source)]
    encoder = reading.model_encoder
    assert reading.expected and encoder
    as_trained = column_names(align(table, reading.expected))
    if (place := find_place(as_trained, encoder.column, by_position=False)) is None:
        raise DksvdError(
            f"{table.source} has no column {encoder.column!r}, which the model needs. "
            f"If it has another name, give that with --{encoder.kind}."
        )
    return names[place]


def _image(images: Path | Mapping[str, Image], cell: str) -> Path | Image:
    if not isinstance(images, Path):
        return images[cell]
    # A table that was made on Windows has backslashes.
    return images / (cell if os.path.lexists(images / cell) else cell.replace("\\", "/"))


@lru_cache(1)
def _network(
    kind: str,
    choice: str | Path | None,
    side: int | None,
    cache: Path | None,
    expected: Encoder | None,
) -> Pretrained | Resizer:
    """It is kept, so a daemon that reads its data again looks nothing up and downloads nothing."""
    if choice:
        weights = chosen_weights(str(choice), cache, expected)
    elif expected and expected.sha256:
        weights = recorded_weights(expected, cache)
    else:
        return Resizer(expected.side if expected else side or DEFAULT_SIDE)
    if expected and weights.sha256 != expected.sha256:
        raise DksvdError(
            f"The model was trained with {expected}, but the files of {weights} have the hash "
            f"{weights.sha256[:12]}. Give the same encoder with --encoder."
        )
    return Pretrained(weights, kind)


def _joined(
    table: Table,
    column: str,
    codes: np.ndarray,
    keys: Sequence[bytes],
    cache: FeatureCache,
    width: int,
) -> np.ndarray:
    """The table's other numbers, then each row's features, which are NaN for an empty cell."""
    others = [place for place, name in enumerate(table.number_names) if name != column]
    kind = np.result_type(table.numbers, np.float32).type if others else np.float32
    matrix = Matrix(kind, len(others) + width, len(table))
    step, absent = max(1, BLOCK_CELLS // width), np.full(width, np.nan, np.float32)
    for start in range(0, len(table), step):
        rows = slice(start, start + step)
        features = np.array([absent if code < 0 else cache[keys[code]] for code in codes[rows]])
        block = matrix.next_block(len(features))
        block[: len(others)], block[len(others) :] = table.numbers[rows, others].T, features.T
        matrix.append(block)
    return matrix.finish()

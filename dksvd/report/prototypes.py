"""A predictor's prototypes, such as atoms: as pictures for images, or else as a heat map."""

import math
import re
from dataclasses import dataclass

import numpy as np

from dksvd.data.encoding import Encoding
from dksvd.models.patches import MIN_SIDE, ImageShape
from dksvd.models.predictor import Predictor, Prototypes
from dksvd.models.scaler import MIN_SIGNAL_COLUMNS, Scaler
from dksvd.pipeline.model import Model

# As many classes, prototypes and columns as stay legible on a page.
_PICTURED = {"max_classes": 100, "max_shown": 160}
_MAPPED = {"max_classes": 10, "max_shown": 80}
_MAX_COLUMNS, _MIN_PER_CLASS = 60, 4
# Neighbouring pixels correlate by more than this, and unrelated columns of a table by about zero.
_MIN_PIXEL_CORRELATION = 0.2
_COLOURS = "Blue is positive and orange negative."


@dataclass(frozen=True)
class Pictures:
    """Strips of images (images, height, width, channels) by name, with values about zero."""

    strips: dict[str, np.ndarray]
    caption: str = ""


@dataclass(frozen=True)
class HeatMap:
    """Blocks of signed values (rows, stripes) by name, side by side."""

    rows: list[str]
    blocks: dict[str, np.ndarray]
    caption: str = ""


def figures(model: Model, predictor: Predictor) -> list[Pictures | HeatMap]:
    prototypes, encoding, extractor = predictor.prototypes, model.encoding, model.extractor
    if not prototypes or (vectors := predictor.extractor.invert(prototypes.vectors)) is None:
        return []
    shape = _image_shape(vectors, encoding)
    if not shape:
        # A table's atoms mean little to a reader, unless they are all that the model has.
        if encoding.classes and not _is_signal(predictor, encoding):
            return []
        names = list(encoding.columns.numbers)
        for column, categories in zip(encoding.columns.texts, encoding.categories, strict=True):
            names += [f"{column} = {category}" for category in categories]
        groups, caption = _first(vectors, prototypes, encoding, **_MAPPED)
        return [] if extractor else [_heat_map(groups, caption, vectors, names)]

    if extractor:
        if (pixels := extractor.invert(vectors * predictor.extractor.input_scale)) is None:
            return []
        vectors = pixels
    groups, caption = _first(vectors, prototypes, encoding, **_PICTURED)
    strips = {name: group.reshape(-1, *shape) for name, group in groups.items()}
    caption += f" Each is {shape[0]}×{shape[1]}, at its own contrast."
    caption += f" {_COLOURS}" if shape[2] != 3 else ""
    if not extractor:
        return [Pictures(strips, caption)]
    caption += " Each is a blurred estimate of an image with those features."
    found: list[Pictures | HeatMap] = [Pictures(strips, caption)]
    if (filters := extractor.filters) is not None:
        found.append(Pictures({"The patches whose responses are the image features": filters}))
    return found


def _is_signal(predictor: Predictor, encoding: Encoding) -> bool:
    """Many columns on one scale, which training then leaves unstandardised."""
    scaler = predictor.extractor
    on_one_scale = isinstance(scaler, Scaler) and scaler.scaling != "standard"
    return on_one_scale and len(encoding.columns.ordinary_numbers) >= MIN_SIGNAL_COLUMNS


def _first(
    vectors: np.ndarray,
    prototypes: Prototypes,
    encoding: Encoding,
    max_classes: int,
    max_shown: int,
) -> tuple[dict[str, np.ndarray], str]:
    """The first vectors of the first classes, and a sentence that says how many those are."""
    parts = np.split(vectors, prototypes.per_class.cumsum())
    learned = [pair for pair in zip(encoding.classes or [""], parts, strict=False) if len(pair[1])]
    each = max(_MIN_PER_CLASS, max_shown // min(len(learned), max_classes))
    groups = {name: part[:each] for name, part in learned[:max_classes]}
    extent = f"{sum(map(len, groups.values())):,} of {len(vectors):,} {prototypes.name}s"
    if len(groups) < len(learned):
        extent += f", from the first {len(groups)} of {len(learned):,} classes"
    return groups, f"{extent}."


def _image_shape(vectors: np.ndarray, encoding: Encoding) -> ImageShape | None:
    """As the file gave it, or else a square if the columns look like the pixels of one."""
    columns = encoding.columns
    count, side = len(columns.numbers), math.isqrt(len(columns.numbers))
    if columns.texts:
        return None
    if columns.image_shape:
        return columns.image_shape if math.prod(columns.image_shape) == count else None
    named_alike = len({re.sub(r"\d+", "", name) for name in columns.numbers}) == 1
    if side**2 != count or side < MIN_SIDE or not named_alike:
        return None
    squares = vectors.reshape(-1, side, side)
    squares = squares - squares.mean(axis=(1, 2), keepdims=True)
    covariance = (squares[:, 1:] * squares[:, :-1]).sum()  # of each pixel with the one below it
    return (side, side, 1) if covariance > _MIN_PIXEL_CORRELATION * (squares**2).sum() else None


def _heat_map(
    groups: dict[str, np.ndarray], extent: str, vectors: np.ndarray, names: list[str]
) -> HeatMap:
    shown = np.sort(np.argsort(-(vectors**2).sum(axis=0), kind="stable")[:_MAX_COLUMNS])
    caption = f"{extent} Each is a stripe, on the scaled columns. {_COLOURS}"
    if len(shown) < len(names):
        caption += f" Of {len(names):,} columns, these {len(shown)} weigh most."
    blocks = {name: group[:, shown].T for name, group in groups.items()}
    return HeatMap([names[column] for column in shown], blocks, caption)

"""The dictionary: pictures for images, and a heat map for tables."""

import math
import re
from xml.etree.ElementTree import Element

import numpy as np

from dksvd.features.patches import LEAST_SIDE, SIDE, ImageShape
from dksvd.model import Model
from dksvd.sparse.dictionary import unit_rows
from dksvd_cli.report.inversion import likely_images
from dksvd_cli.report.markup import aside, png_address, section, shades, shortened, tag

_MOST_CLASSES_PICTURED, _MOST_CLASSES_MAPPED, _MOST_COLUMNS = 100, 20, 60
_MOST_PIXELS = 64  # along a picture's side
_MAP_WIDTH, _MAP_TOP, _LINE, _LETTER, _MOST_LETTERS = 920, 22, 16, 7.5, 30
_COLOURS = "Blue is positive and orange negative."

Groups = dict[str, np.ndarray]
"""Some atoms of each class, as (atoms, features)."""


def atoms_section(model: Model) -> Element:
    shape = model.patches.shape if model.patches else _image_shape(model)
    return section("Atoms", *(_pictures(model, shape) if shape else _heat_map(model)))


def _on_features(model: Model) -> np.ndarray:
    """The atoms as directions among the scaled features: no constant, and no learned metric."""
    embedding = model.classifier.embedding
    atoms, constant = np.hsplit(model.classifier.atoms, [len(embedding.gain)])
    if embedding.metric is not None:
        atoms = unit_rows(atoms @ np.linalg.pinv(embedding.metric))
    # An atom and its negative code alike, so show the one that points the way the rows do.
    return atoms * np.where((constant if constant.size else atoms).sum(axis=1) < 0, -1, 1)[:, None]


def _groups(model: Model, most_classes: int, most_atoms: int) -> Groups:
    """The first atoms of the first classes."""
    names = model.encoding.classes or ("",)
    parts = np.split(_on_features(model), np.cumsum(model.classifier.sizes)[:-1])
    learned = [(name, part) for name, part in zip(names, parts, strict=True) if len(part)]
    each = max(4, most_atoms // min(len(learned), most_classes))
    return {name: part[:each] for name, part in learned[:most_classes]}


def _extent(model: Model, groups: Groups) -> str:
    atoms, classes = len(model.classifier.atoms), int((model.classifier.sizes > 0).sum())
    whose = f", from the first {len(groups)} of {classes:,} classes" * (len(groups) < classes)
    return f"{sum(map(len, groups.values())):,} of {atoms:,} atoms{whose}."


def _image_shape(model: Model) -> ImageShape | None:
    """As the file gave it, or else a square if the columns look like the pixels of one."""
    columns = model.encoding.columns
    count, side = len(columns.numbers), math.isqrt(len(columns.numbers))
    if columns.texts:
        return None
    if columns.image_shape:
        return columns.image_shape if math.prod(columns.image_shape) == count else None
    named_alike = len({re.sub(r"\d+", "", name) for name in columns.numbers}) == 1
    if side**2 != count or side < LEAST_SIDE or not named_alike:
        return None
    # A pixel is like the one below it; a table's column is not like the one so many places on.
    squares = _on_features(model).reshape(-1, side, side)
    squares = squares - squares.mean(axis=(1, 2), keepdims=True)
    likeness = (squares[:, 1:] * squares[:, :-1]).sum()
    return (side, side, 1) if likeness > 0.2 * (squares**2).sum() else None


def _pictures(model: Model, shape: ImageShape) -> list[Element]:
    groups = _groups(model, _MOST_CLASSES_PICTURED, 160)
    words = f"{_extent(model, groups)} Each is {shape[0]}×{shape[1]}, at its own contrast."
    if shape[2] != 3:
        words += f" {_COLOURS}"
    patches = []
    if model.patches:
        groups = likely_images(model.patches, model.classifier.embedding, groups)
        words += (
            " They are atoms of the image features, so each picture is a blurred estimate of an "
            "image with those features."
        )
        planes = model.patches.atoms.reshape(-1, shape[2], SIDE, SIDE)
        name = "The patch atoms, whose responses are the image features"
        patches = [_strip(name, planes.transpose(0, 2, 3, 1))]
    strips = [_strip(name, atoms.reshape(-1, *shape)) for name, atoms in groups.items()]
    return [tag("div", *strips, class_="strips"), aside(words), *patches]


def _strip(name: str, images: np.ndarray) -> Element:
    """images is (atoms, height, width, channels)."""
    step = -(-max(images.shape[1:3]) // _MOST_PIXELS)
    pictures = []
    for image in images[:, ::step, ::step]:
        planes = image if image.shape[2] == 3 else image.mean(axis=2)
        planes = planes / (np.abs(planes).max() or 1)
        pixels = 127.5 * (1 + planes) if planes.ndim == 3 else shades(planes)
        pictures.append(tag("img", src=png_address(pixels), alt=""))
    return tag("figure", tag("figcaption", name), tag("div", *pictures), class_="strip")


def _heat_map(model: Model) -> list[Element]:
    columns, groups = model.encoding.columns, _groups(model, _MOST_CLASSES_MAPPED, 80)
    names = list(columns.numbers)
    for column, categories in zip(columns.texts, model.encoding.categories, strict=True):
        names += [f"{column} = {category}" for category in categories]
    weights = (_on_features(model) ** 2).sum(axis=0)
    shown = np.sort(np.argsort(-weights, kind="stable")[:_MOST_COLUMNS])
    atoms = np.vstack(list(groups.values()))[:, shown]
    reach, height = np.quantile(np.abs(atoms), 0.99) or 1, _LINE * len(shown)
    labels = [shortened(names[column], _MOST_LETTERS) for column in shown]
    left = 12 + _LETTER * max(map(len, labels))
    stripe = (_MAP_WIDTH - left) / len(atoms)

    box = f"0 0 {_MAP_WIDTH} {_MAP_TOP + height + 1}"
    drawing = tag("svg", viewBox=box, role="img", aria_label="a heat map of the atoms")
    for line, (label, column) in enumerate(zip(labels, shown, strict=True)):
        whole, y = tag("title", names[column]), _MAP_TOP + _LINE * line + 12
        drawing.append(tag("text", label, whole, x=left - 8, y=y, text_anchor="end"))
    for name, group in groups.items():
        width, address = stripe * len(group), png_address(shades(group[:, shown].T / reach))
        area = {"x": left, "y": _MAP_TOP, "width": width - 3, "height": height}
        drawing.append(tag("image", href=address, preserveAspectRatio="none", **area))
        drawing.append(tag("rect", tag("title", name), class_="frame", **area))
        drawing.append(tag("text", shortened(name, max(2, int(width / _LETTER))), x=left, y=14))
        left += width
    words = f"{_extent(model, groups)} Each stripe is an atom, on the scaled columns. {_COLOURS}"
    if len(shown) < len(names):
        words += f" Of {len(names):,} columns, these {len(shown)} weigh most."
    return [tag("div", tag("div", drawing, class_="wide"), class_="scroll"), aside(words)]

"""What a report shows of a dictionary: its atoms as pictures for images, or else as a heat map."""

import math
import re

import numpy as np

from dksvd.data.encoding import Encoding
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.patches import MIN_SIDE, SIDE, ImageShape, PatchFeatures
from dksvd.report.details import Details, HeatMap, Pictures
from dksvd.report.inversion import likely_images
from dksvd.report.text import counted
from dksvd.sparse.dictionary import unit_rows

# As many classes, atoms and columns as stay legible on a page.
_PICTURED = {"max_classes": 100, "max_atoms": 160}
_MAPPED = {"max_classes": 20, "max_atoms": 80}
_MAX_COLUMNS, _MIN_ATOMS_A_CLASS = 60, 4
# Neighbouring pixels correlate by more than this, and unrelated columns of a table by about zero.
_MIN_PIXEL_CORRELATION = 0.2
_COLOURS = "Blue is positive and orange negative."


def describe(
    classifier: DictionaryClassifier, patches: PatchFeatures | None, encoding: Encoding
) -> Details:
    atoms = _in_feature_space(classifier)
    shape = patches.shape if patches else _image_shape(atoms, encoding)
    groups, extent = _first_atoms(atoms, classifier, encoding, **(_PICTURED if shape else _MAPPED))
    if patches:
        groups = likely_images(patches, classifier.scaler, groups)
    return Details(
        summary=f"{counted(len(atoms), 'atom')} and sparsity {classifier.sparsity}",
        title="Atoms",
        figures=_pictures(groups, extent, shape, patches)
        if shape
        else [_heat_map(groups, extent, atoms, encoding)],
        per_class={"atoms": classifier.sizes.tolist()},
        phase_names={"coding": "sparse coding", "update": "atom update"},
        curves_note="Rows have a squared length of one.",
    )


def _in_feature_space(classifier: DictionaryClassifier) -> np.ndarray:
    """The atoms as directions among the scaled features: no constant, and no learned metric."""
    scaler = classifier.scaler
    atoms, constant = np.hsplit(classifier.atoms, [len(scaler.gain)])
    if scaler.metric is not None:
        atoms = unit_rows(atoms @ np.linalg.pinv(scaler.metric))
    # An atom and its negative code alike, so show the one that points the way the rows do.
    return atoms * np.where((constant if constant.size else atoms).sum(axis=1) < 0, -1, 1)[:, None]


def _first_atoms(
    atoms: np.ndarray,
    classifier: DictionaryClassifier,
    encoding: Encoding,
    max_classes: int,
    max_atoms: int,
) -> tuple[dict[str, np.ndarray], str]:
    """The first atoms of the first classes, and a sentence that says how many those are."""
    parts = zip(encoding.classes or [""], np.split(atoms, classifier.sizes.cumsum()), strict=False)
    learned = [(name, part) for name, part in parts if len(part)]
    each = max(_MIN_ATOMS_A_CLASS, max_atoms // min(len(learned), max_classes))
    groups = {name: part[:each] for name, part in learned[:max_classes]}
    extent = f"{sum(map(len, groups.values())):,} of {len(atoms):,} atoms"
    if len(groups) < len(learned):
        extent += f", from the first {len(groups)} of {len(learned):,} classes"
    return groups, f"{extent}."


def _image_shape(atoms: np.ndarray, encoding: Encoding) -> ImageShape | None:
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
    squares = atoms.reshape(-1, side, side)
    squares = squares - squares.mean(axis=(1, 2), keepdims=True)
    covariance = (squares[:, 1:] * squares[:, :-1]).sum()  # of each pixel with the one below it
    return (side, side, 1) if covariance > _MIN_PIXEL_CORRELATION * (squares**2).sum() else None


def _pictures(
    groups: dict[str, np.ndarray], extent: str, shape: ImageShape, patches: PatchFeatures | None
) -> list[Pictures | HeatMap]:
    strips = {name: group.reshape(-1, *shape) for name, group in groups.items()}
    caption = f"{extent} Each is {shape[0]}×{shape[1]}, at its own contrast."
    if shape[2] != 3:
        caption += f" {_COLOURS}"
    if not patches:
        return [Pictures(strips, caption)]
    caption += (
        " They are atoms of the image features, so each picture is a blurred estimate of an "
        "image with those features."
    )
    name = "The patch atoms, whose responses are the image features"
    filters = patches.atoms.reshape(-1, shape[2], SIDE, SIDE).transpose(0, 2, 3, 1)
    return [Pictures(strips, caption), Pictures({name: filters})]


def _heat_map(
    groups: dict[str, np.ndarray], extent: str, atoms: np.ndarray, encoding: Encoding
) -> HeatMap:
    names = list(encoding.columns.numbers)
    for column, categories in zip(encoding.columns.texts, encoding.categories, strict=True):
        names += [f"{column} = {category}" for category in categories]
    shown = np.sort(np.argsort(-(atoms**2).sum(axis=0), kind="stable")[:_MAX_COLUMNS])
    caption = f"{extent} Each stripe is an atom, on the scaled columns. {_COLOURS}"
    if len(shown) < len(names):
        caption += f" Of {len(names):,} columns, these {len(shown)} weigh most."
    blocks = {name: group[:, shown].T for name, group in groups.items()}
    return HeatMap([names[column] for column in shown], blocks, caption)

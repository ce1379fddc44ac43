"""A folder of images as a table of paths, with the names of its subfolders as labels."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dksvd.base.errors import DksvdError
from dksvd.data.table import ARRAY_LABEL, Table, Texts

IMAGE_COLUMN = "image"
SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"}
# These often lie among images. Any other file is reported if it cannot be read, not skipped.
_NOTES = {".txt", ".md", ".csv", ".xlsx", ".json", ".xml", ".ini", ".db", "readme", "license"}


def holds_images(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    suffixes = {file.suffix.lower() for file in _files(path)}
    return bool(suffixes & SUFFIXES) and not suffixes & {".parquet", ".pq"}


def list_images(path: Path) -> tuple[Table, Path]:
    """The table, and the folder from which its paths start. An image at the top has no label."""
    root, files = (path, _files(path)) if path.is_dir() else (path.parent, [path])
    found = [f.relative_to(root) for f in files if (f.suffix or f.name).lower() not in _NOTES]
    texts = {IMAGE_COLUMN: Texts(np.arange(len(found)), tuple(map(str, found)))}
    labels = [file.parts[0] if file.parts[1:] else "" for file in found]
    if any(labels):
        texts[ARRAY_LABEL] = Texts.of(np.array(labels))
    name, nothing = path.absolute().name, np.empty((len(found), 0), np.float32)
    return Table(name, nothing, (), texts, label=ARRAY_LABEL, order=tuple(texts)), root


def require_class_folders(listed: Table) -> None:
    """With train/cat and test/cat, the classes would be train and test."""
    first: dict[str, str] = {}
    for top, inner, *deeper in (p for p in _parts(listed) if len(p) > 1):
        if deeper and (other := first.setdefault(inner, top)) != top:
            raise DksvdError(
                f"{listed.source} has both {other}/{inner} and {top}/{inner}, so it is unclear "
                "which folders are the classes. Give the folder just above the classes, or a "
                "table of paths and labels with --image."
            )


def _parts(listed: Table) -> Iterator[tuple[str, ...]]:
    return (Path(file).parts for file in listed.texts[IMAGE_COLUMN].values)


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In order, without hidden files, and without following a link round in a circle."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith(".") and entry.name != "__MACOSX":
            yield from _files(entry, (*above, real)) if entry.is_dir() else [entry]

"""Public data sets, read from a folder. None of them is part of the project.

The folder holds mnist, usps, isolet, satimage and pendigits as .npz files with x_train, y_train,
x_test and y_test, and UCI's winequality-red.csv and heart/processed.*.data. Fashion-MNIST is read
from its four .gz files, in the folder or where Debian's dataset-fashion-mnist puts them.
The subfolder tables holds adult-train, adult-test, credit, support2, diabetes130 and annthyroid as
.csv.gz files.
"""

import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dksvd_cli.paper.digits import downsampled

Rows = tuple[np.ndarray, np.ndarray]

_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


class Split(NamedTuple):
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def stored(folder: Path, name: str) -> Split:
    with np.load(folder / f"{name}.npz") as file:
        return Split(*(file[field] for field in Split._fields))


def flattened(folder: Path, name: str) -> Split:
    return _changed(stored(folder, name), lambda x: x.reshape(len(x), -1))


def mnist256(folder: Path) -> Split:
    """Each image resized to 16×16 and flattened, as in the paper."""
    return _changed(stored(folder, "mnist"), downsampled)


def paper(folder: Path) -> Split:
    """The digits 0 to 4 of MNIST-256."""
    x_train, y_train, x_test, y_test = mnist256(folder)
    train, test = y_train < 5, y_test < 5
    return Split(x_train[train], y_train[train], x_test[test], y_test[test])


def fashion(folder: Path) -> Split:
    source = folder if (folder / "train-images-idx3-ubyte.gz").exists() else _DEBIAN_FASHION

    def read(name: str, header: int) -> np.ndarray:
        packed = (source / f"{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    def part(name: str) -> Rows:
        return read(f"{name}-images-idx3", 16).reshape(-1, 28, 28), read(f"{name}-labels-idx1", 8)

    return Split(*part("train"), *part("t10k"))


def heart(folder: Path) -> Rows:
    """The four hospitals pooled, NaN where missing. The label is 1 for any disease."""
    files = sorted((folder / "heart").glob("processed.*.data"))
    table = np.vstack([np.genfromtxt(file, delimiter=",") for file in files])
    return table[:, :-1], (table[:, -1] > 0).astype(int)


def wine_quality(folder: Path) -> Rows:
    table = np.loadtxt(folder / "winequality-red.csv", delimiter=";", skiprows=1)
    return table[:, :-1], table[:, -1].astype(int)


def _changed(split: Split, change: Callable[[np.ndarray], np.ndarray]) -> Split:
    return split._replace(x_train=change(split.x_train), x_test=change(split.x_test))


SPLIT: dict[str, Callable[[Path], Split]] = {
    "mnist": partial(stored, name="mnist"),
    "fashion": fashion,
    "mnist256": mnist256,
    **{name: partial(flattened, name=name) for name in ("usps", "isolet", "satimage", "pendigits")},
}
"""Data sets that come with test rows."""

UNSPLIT: dict[str, Callable[[Path], Rows]] = {"heart": heart, "wine-quality": wine_quality}
"""Small tables, for cross-validation."""

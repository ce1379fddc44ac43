"""The paper's data: MNIST's digits 0 to 4, with 256 features each."""

from pathlib import Path

import numpy as np
from PIL import Image

from dksvd.base.errors import DksvdError
from dksvd.data.table import Table
from dksvd.files.tables import read_own_test, read_table
from dksvd_cli.paper.setting import DIGITS

SIDE = 16
_MIN_OF_EACH = 100

Rows = tuple[np.ndarray, np.ndarray]


def downsampled(images: np.ndarray) -> np.ndarray:
    """(rows, height, width) to (rows, 256): resized to 16×16, bilinear and antialiased."""
    small = [
        np.asarray(Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        for image in images.astype(np.float32)
    ]
    return np.reshape(small, (len(images), SIDE**2))


def read_digits(path: Path) -> Rows:
    """Training and test rows together, since the paper cross-validates on the whole database."""
    tables = read_table(path), read_own_test(path)
    x, y = map(np.concatenate, zip(*(_rows(t) for t in tables if t is not None), strict=True))
    if np.bincount(y, minlength=len(DIGITS)).min() < _MIN_OF_EACH:
        raise DksvdError(
            f"{path.name} has fewer than {_MIN_OF_EACH} images of one of the digits 0 to 4: "
            "give Keras's mnist.npz"
        )
    return x, y


def _rows(table: Table) -> Rows:
    shape = table.image_shape
    if shape is None or shape[2] != 1 or table.label is None or np.isnan(table.numbers).any():
        raise DksvdError(
            f"{table.source} does not hold whole grey images with labels: give Keras's mnist.npz"
        )
    labels = table.texts[table.label]
    names = np.array([*labels.values, ""])[labels.codes]
    return _first_digits(table.numbers.reshape(-1, *shape[:2]), names)


def _first_digits(images: np.ndarray, names: np.ndarray) -> Rows:
    kept = np.isin(names, DIGITS)
    return downsampled(images[kept]), names[kept].astype(int)


def fetch_digits() -> Rows:
    """From OpenML. scikit-learn keeps the download for the next run."""
    from sklearn.datasets import fetch_openml

    try:
        # The default parser needs pandas.
        x, y = fetch_openml(
            "mnist_784", version=1, return_X_y=True, as_frame=False, parser="liac-arff"
        )
    except (OSError, ValueError) as error:
        raise DksvdError(f"cannot fetch MNIST ({error}): give its mnist.npz with --data") from None
    return _first_digits(x.reshape(-1, 28, 28), y)

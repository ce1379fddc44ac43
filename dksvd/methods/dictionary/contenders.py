"""Among many classes, a training step codes each row only under those that could claim it.

Coding a row under every class is nearly all the work of such a step, and the classes that fit it
badly get no gradient. They are ranked by ridge regression on all of a class's atoms, which takes
one matrix product. The choice reads only the row and the shared atoms, so it raises no sensitivity.
Prediction still asks every class.
"""

import numpy as np

from dksvd.models.dictionary import DictionaryClassifier
from dksvd.sparse.compiling import aligned, kernel
from dksvd.sparse.dictionary import Codes
from dksvd.sparse.lanes import LANES, argmax, broadcast, if_greater, load
from dksvd.sparse.threads import map_blocks

_CONTENDERS = 16  # for each row, with its own class
_MAX_PLAIN_CLASSES = 32  # up to so many, ranking the classes would save little
# With less, a class of many atoms would explain all of any row that has few features.
_RIDGE_PENALTY = 0.04
_BLOCK_VALUES = 2**20  # products that stay in the cache


def code_contenders(
    classifier: DictionaryClassifier, rows: np.ndarray, labels: np.ndarray, sparsity: int
) -> tuple[np.ndarray, Codes]:
    """The classes (rows, contenders), each row's own among them, and its codes under those."""
    if np.count_nonzero(classifier.sizes) <= _MAX_PLAIN_CLASSES:
        every = np.broadcast_to(np.arange(classifier.classes), (len(rows), classifier.classes))
        return every, classifier.dictionary.code(rows, sparsity)
    classes, axes = np.empty((len(rows), _CONTENDERS), np.int64), _ridge_axes(classifier)
    classes[:, 0] = labels
    floors = np.where(classifier.sizes > 0, 0, -np.inf).astype(np.float32)

    def work(part: slice) -> None:
        _rank(rows[part] @ axes, floors, classes[part])

    map_blocks(work, len(rows), max(64, _BLOCK_VALUES // axes.shape[1]))
    return classes, classifier.dictionary.code_own(rows, classes, sparsity)


def _ridge_axes(classifier: DictionaryClassifier) -> np.ndarray:
    """(features, places · classes). A row's squares along a class's axes are what it explains."""
    sizes, width = classifier.sizes, classifier.atoms.shape[1]
    atoms = np.zeros((len(sizes), sizes.max(), width), np.float32)
    atoms[np.arange(sizes.max()) < sizes[:, None]] = classifier.atoms
    gram = atoms @ atoms.transpose(0, 2, 1) + _RIDGE_PENALTY * np.eye(sizes.max(), dtype=np.float32)
    axes = np.linalg.inv(np.linalg.cholesky(gram)) @ atoms
    return np.ascontiguousarray(axes.transpose(2, 1, 0)).reshape(width, -1)


@kernel
def _rank(products: np.ndarray, floors: np.ndarray, classes: np.ndarray) -> None:
    """After each row's own class, list the others that explain most of it."""
    count, explained = len(floors), aligned(len(floors) + LANES)
    explained[count:] = -np.inf
    for row in range(len(products)):
        for group in range(count):
            explained[group] = floors[group]
        for start in range(0, products.shape[1], count):
            along = products[row, start : start + count]
            for group in range(count):
                explained[group] += along[group] * along[group]
        for place in range(1, classes.shape[1]):
            explained[classes[row, place - 1]] = -np.inf
            top, offsets = broadcast(-np.inf), broadcast(0)
            for first in range(0, count, LANES):
                offsets = if_greater(load(explained, first), top, broadcast(first), offsets)
                top = if_greater(load(explained, first), top, load(explained, first), top)
            best = argmax(top, offsets)  # After a NaN it may be a class that has no atoms.
            classes[row, place] = best if explained[best] >= 0 else classes[row, 0]

"""How well a vector singles out one row.

A vector's length and sign tell nothing, so the distance to a row is the sine of their angle. Being
near a row is not enough: an atom is near every row of a tight cluster. So the measure is the
*ratio* of the distance to the nearest row to the distance to the fifth nearest. Up to four copies
of a row cannot hide it, and what five rows share is not one row's secret, as in the support rule.
"""

from dataclasses import dataclass

import numpy as np

from dksvd.aggregation.contribution import MIN_SUPPORT

_ROUNDING = 1e-6  # added to distances, so that equal rows have a ratio of one
_BLOCK_VALUES = 2**22


def neighbours(vectors: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each unit vector's five nearest unit targets and their distances, nearest first."""
    size = max(16, _BLOCK_VALUES // len(targets))
    nearest = np.empty((len(vectors), MIN_SUPPORT), np.intp)
    distances = np.empty(nearest.shape)
    for start in range(0, len(vectors), size):
        part = slice(start, start + size)
        cosines = vectors[part] @ targets.T
        np.abs(cosines, out=cosines)
        for rank in range(MIN_SUPPORT):  # several times faster than argpartition
            nearest[part, rank] = best = cosines.argmax(axis=1)
            cosines[np.arange(len(best)), best] = -1
        distances[part] = _sines(vectors[part], targets[nearest[part]])
    order = distances.argsort(axis=1)
    return np.take_along_axis(nearest, order, 1), np.take_along_axis(distances, order, 1)


def _sines(vectors: np.ndarray, near: np.ndarray) -> np.ndarray:
    """In float64, since a cosine in float32 cannot tell angles under 1/2000 apart."""
    vectors, near = vectors.astype(float), near.astype(float)
    lengths = np.einsum("vf,vf->v", vectors, vectors)[:, None] * (near**2).sum(axis=2)
    squares = np.einsum("vf,vnf->vn", vectors, near) ** 2 / np.maximum(lengths, 1e-30)
    return np.sqrt(np.maximum(1 - squares, 0)) + _ROUNDING


@dataclass(frozen=True)
class Best:
    """For each row of the audit, the match that singled it out most."""

    ratio: np.ndarray  # one if no vector was nearest to the row
    distance: np.ndarray

    @staticmethod
    def none(rows: int) -> "Best":
        return Best(np.ones(rows), np.ones(rows))

    def note(self, rows: np.ndarray, distances: np.ndarray) -> None:
        """Take the nearest rows of some vectors, and each vector's five distances."""
        ratios = distances[:, 0] / distances[:, -1]
        np.minimum.at(self.ratio, rows, ratios)
        improved = self.ratio[rows] == ratios
        self.distance[rows[improved]] = distances[improved, 0]

"""Test figures from counts, so that one file and a whole federation are scored by the same code."""

import math

import numpy as np

from dksvd.base.records import Tagged


class Evaluation(Tagged):
    rows: int
    error: float
    accuracy: float
    accuracy_interval: tuple[float, float]  # 95%, Wilson's, widened for any noise
    balanced_accuracy: float | None  # None if noise hides a class, as it would flatter the rest
    recall: dict[str, float | None]  # None for a class with too few test rows
    auroc: float | None  # two classes only
    auroc_interval: tuple[float, float] | None  # 95%, DeLong's, widened for any noise
    confusion: tuple[tuple[int, ...], ...]  # a row for each true class
    noise: float  # standard deviation of the noise in each count


class Tally:
    """Counts in one vector. A row adds one to each of its four tables.

    The first two follow from the confusion matrix, but adding its cells would add their noise.
    """

    SENSITIVITY = 2.0

    def __init__(self, classes: tuple[str, ...], bins: int) -> None:
        self.classes, count = classes, len(classes)
        self._shapes = [(1, 2), (count, 2), (count, count), (2, bins if count == 2 else 0)]
        self.counts = np.zeros(sum(map(math.prod, self._shapes)))

    def _tables(self) -> list[np.ndarray]:
        parts = np.split(self.counts, np.cumsum([math.prod(s) for s in self._shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def add_unknown(self, rows: int) -> None:
        """Rows of a class that the model lacks are errors, of no class."""
        self._tables()[0][0, 0] += rows

    def add(self, labels: np.ndarray, logits: np.ndarray) -> None:
        overall, by_class, confusion, ranks = self._tables()
        predicted = logits.argmax(axis=1)
        right = (predicted == labels).astype(int)
        np.add.at(overall, (0, right), 1)
        np.add.at(by_class, (labels, right), 1)
        np.add.at(confusion, (labels, predicted), 1)
        if bins := ranks.shape[1]:
            place = 0.5 + np.arctan((logits[:, 1] - logits[:, 0]) / 2) / np.pi
            np.add.at(ranks, (labels, np.minimum(place * bins, bins - 1).astype(int)), 1)

    def evaluation(self, noise: float = 0.0) -> Evaluation | None:
        overall, by_class, confusion, ranks = self._tables()
        wrong, right = np.maximum(overall[0], 0)
        if (rows := wrong + right) < max(1, 10 * noise):
            return None
        accuracy = right / rows
        # Noise can take a recall past 1. It is clipped after the mean, which would else be low.
        recall = {
            name: float(counts[1] / counts.sum()) if counts.sum() >= max(1, 4 * noise) else None
            for name, counts in zip(self.classes, by_class, strict=True)
        }
        known = [value for value in recall.values() if value is not None]
        # With many classes most cells are empty, and their noise would swamp the real errors.
        floor = noise * max(0, math.log(len(self.classes) / 2))
        hidden = not known or (noise and len(known) < len(recall))
        auroc = _auroc(ranks, noise) if ranks.size and len(known) == 2 else (None, None)
        return Evaluation(
            rows=round(rows),
            error=wrong / rows,
            accuracy=accuracy,
            accuracy_interval=_interval(accuracy, rows, noise),
            balanced_accuracy=None if hidden else float(np.clip(np.mean(known), 0, 1)),
            recall={name: value and min(1, max(0, value)) for name, value in recall.items()},
            auroc=auroc[0],
            auroc_interval=auroc[1],
            confusion=np.where(confusion > floor, np.rint(confusion), 0).astype(int).tolist(),
            noise=noise,
        )


def _interval(accuracy: float, rows: float, noise: float, z: float = 1.96) -> tuple[float, float]:
    shrink = 1 + z**2 / rows
    middle = (accuracy + z**2 / (2 * rows)) / shrink
    variance = accuracy * (1 - accuracy) / rows + (z**2 / 4 + noise**2) / rows**2
    margin = z * math.sqrt(variance) / shrink
    return max(0.0, middle - margin), min(1.0, middle + margin)


def _auroc(ranks: np.ndarray, noise: float) -> tuple[float, tuple[float, float]]:
    """The chance that a row of the second class outranks one of the first; a tie counts half."""
    rows = np.maximum(ranks.sum(axis=1, keepdims=True), 1)
    below = (ranks.cumsum(axis=1) - ranks / 2) / rows
    area = float(np.clip(ranks[1] @ below[0] / rows[1, 0], 0, 1))
    # How much one more row in each bin would move the area.
    influence = (np.stack([1 - below[1], below[0]]) - area) / rows
    margin = 1.96 * math.sqrt((influence**2 * (np.maximum(ranks, 0) + noise**2)).sum())
    return area, (max(0.0, area - margin), min(1.0, area + margin))

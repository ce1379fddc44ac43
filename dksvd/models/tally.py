"""The one summary that all test figures come from: how rows add to it, and how it is tidied."""

import math
from dataclasses import dataclass

import numpy as np

from dksvd.models.scores import Bins, Scored

# The most that one row adds to the sums of the log-loss, its square, and the Brier score. The
# log-loss has the widest range, so it needs the most weight against the noise.
_LOSS_WEIGHTS = np.array([1.5, 0.5, 0.5])
_MIN_UNKNOWN_PER_NOISE = 3  # rows of an unknown class are rare, so a smaller count is noise


@dataclass(frozen=True)
class Summary:
    """Whole counts that are never negative, and that agree with each other."""

    bins: Bins
    # (2, bins): the rows of each of two classes. With more classes, the wrong and the right rows.
    histogram: np.ndarray
    confusion: np.ndarray
    unknown: int  # rows of a class that the model lacks
    losses: np.ndarray  # sums of the log-loss, its square, and half the sum of squared errors
    noise: float  # in each count as it was summed
    loss_noise: np.ndarray
    total_noise: float  # in the number of right rows, and in that of wrong ones
    class_noise: np.ndarray  # (classes, 2): in each class's right and wrong rows


@dataclass(frozen=True)
class Tally:
    """The layout of the vector. Two classes need only the histogram, which has an edge at 0.

    More classes also need the confusion matrix, and each class's errors in one count, since adding
    up a row of the matrix would add up its noise.
    """

    classes: int
    bins: Bins

    @property
    def sensitivity(self) -> float:
        return math.sqrt((1 if self.classes == 2 else 3) + (_LOSS_WEIGHTS**2).sum())

    @property
    def _loss_units(self) -> np.ndarray:
        return np.array([self.bins.max_loss, self.bins.max_loss**2, 1]) / _LOSS_WEIGHTS

    def vector(self, rows: Scored, unknown: int = 0) -> np.ndarray:
        count, width, right = self.classes, len(self.bins.risks), rows.labels == rows.predicted
        cells = (rows.labels if count == 2 else right) * width
        tables = [np.bincount(cells + self.bins.edges.searchsorted(rows.scores), None, 2 * width)]
        if count > 2:
            tables.append(np.bincount(rows.labels[~right], None, count))
            tables.append(np.bincount(rows.labels * count + rows.predicted, None, count**2))
        return np.concatenate([[unknown], self._losses(rows) / self._loss_units, *tables])

    def _losses(self, rows: Scored) -> np.ndarray:
        """A prediction that is too sure is first mixed with a guess."""
        guess, limit = 1 / self.classes, self.bins.max_confidence
        lead = np.maximum(rows.top - guess, 1e-12)
        kept = np.where(rows.top > limit, (limit - guess) / lead, 1)
        own = kept * rows.own + (1 - kept) * guess
        squares = kept**2 * rows.squares + (1 - kept**2) * guess
        loss = -np.log(np.maximum(own, math.exp(-self.bins.max_loss)))
        return np.array([loss.sum(), (loss**2).sum(), ((squares + 1) / 2 - own).sum()])

    def summary(self, vector: np.ndarray, noise: float = 0.0) -> Summary:
        count, width = self.classes, len(self.bins.risks)
        unknown, losses, cells, rest = np.split(vector, np.cumsum([1, 3, 2 * width]))
        histogram = cells.reshape(2, width)
        if count == 2:
            histogram = np.array([whole_counts(line, line.sum()) for line in histogram])
            low = int(self.bins.edges.searchsorted(0)) + 1
            confusion = np.add.reduceat(histogram, [0, low], axis=1)
            merged = np.array([[low, width - low], [width - low, low]])
        else:
            missed, matrix = rest[:count], rest[count:].reshape(count, count)
            # The wrong and the right rows were each counted twice. Fewer cells have less noise.
            by_class = np.array([missed.sum(), matrix.trace()])
            totals = (count * histogram.sum(axis=1) + width * by_class) / (count + width)
            histogram = np.array(list(map(whole_counts, histogram, totals)))
            confusion = np.diag(whole_counts(matrix.diagonal(), totals[1]))
            for own, errors in enumerate(whole_counts(missed, totals[0])):
                others = np.arange(count) != own
                confusion[own, others] = whole_counts(matrix[own, others], errors)
            merged = np.ones((count, 2))
        return Summary(
            bins=self.bins,
            histogram=histogram,
            confusion=confusion,
            unknown=round(unknown[0]) if unknown[0] > _MIN_UNKNOWN_PER_NOISE * noise else 0,
            losses=losses * self._loss_units,
            noise=noise,
            loss_noise=noise * self._loss_units,
            total_noise=noise * math.sqrt(width if count == 2 else 1 / (1 / width + 1 / count)),
            class_noise=noise * np.sqrt(merged),
        )


def whole_counts(noisy: np.ndarray, total: float) -> np.ndarray:
    """The nearest counts that are not negative and add up to the total, rounded.

    This is the projection onto a simplex. Clipping at zero alone would add rows.
    """
    if (total := round(total)) <= 0:
        return np.zeros(len(noisy), int)
    excess = (np.sort(noisy)[::-1].cumsum() - total) / np.arange(1, len(noisy) + 1)
    running = np.maximum(noisy - excess.max(), 0).cumsum()
    return np.diff(np.rint(running).astype(int), prepend=0)

"""The cross-entropy and its derivatives. Two classes need one score, and more need one each."""

import math

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax

from dksvd.engine.state import Census

MAX_CURVATURE = 0.25  # of one row's loss in one score
# Odds of one in so many can be learned only from this many times more rows, or else from single
# rows. The gap is never below the second figure, at which right labels would be lost too.
_ROWS_PER_ODDS, _MIN_OUTLIER_GAP = 120, 2.5


class Outputs:
    def __init__(self, census: Census) -> None:
        self._learned, learned = census.learned, np.flatnonzero(census.learned)
        self.classes = learned[1:] if len(learned) == 2 else learned  # those with a score
        self.prior = census.log_shares[self.classes] - census.log_shares[learned[0]]
        self._outlier_gap = max(_MIN_OUTLIER_GAP, math.log(census.counts.sum() / _ROWS_PER_ODDS))

    def __len__(self) -> int:
        return len(self.classes)

    def derivatives(self, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's gradient and diagonal Hessian. Both are zero if its class is not learned."""
        chances = expit(scores) if len(self) == 1 else softmax(scores, axis=1)
        chances *= self._learned[labels, None]
        return chances - (labels[:, None] == self.classes), chances * (1 - chances)

    def outliers(self, scores: np.ndarray, labels: np.ndarray, leniency: float = 1) -> np.ndarray:
        """The rows that another class explains far better than their own, whatever its size.

        A model could fit them only by memorising them, which would give them away.
        """
        evidence, own = scores - self.prior, labels[:, None] == self.classes
        best = evidence.max(axis=1, initial=0 if len(self) == 1 else -np.inf)
        return best - (evidence * own).sum(axis=1) > leniency * self._outlier_gap

    def losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        own = labels[:, None] == self.classes
        if len(self) == 1:
            return -log_expit(np.where(own, scores, -scores))[:, 0] * self._learned[labels]
        return -(log_softmax(scores, axis=1) * own).sum(axis=1)

    def for_all_classes(self, values: np.ndarray) -> np.ndarray:
        """From (..., outputs) to (..., classes), with zero for the classes without a score."""
        spread = np.zeros((*values.shape[:-1], len(self._learned)))
        spread[..., self.classes] = values
        return spread

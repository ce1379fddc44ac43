"""A job's protection, as the rules that steps and the aggregator apply."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dksvd.aggregation.accounting import noise_multiplier
from dksvd.aggregation.contribution import MIN_SUPPORT, Sum, clip_factors

Level = Literal["none", "default", "epsilon"]

_MAX_SUPPORT_MARGIN = 2  # rows; the larger noise of --epsilon protects by itself


@dataclass(frozen=True)
class Safeguards:
    level: Level
    epsilon: float | None
    delta: float
    colluders: int

    def noise(self, sensitivity: float, min_noise: float, budget: float) -> float:
        """The standard deviation that a sum needs, given its share of the run's privacy budget."""
        if self.level == "none" or not sensitivity:
            return 0.0
        if self.epsilon is None:
            return float(min_noise)
        multiplier = noise_multiplier(self.epsilon, self.delta)
        return float(max(min_noise, sensitivity * multiplier / math.sqrt(budget)))

    def clip_factors(self, lengths: np.ndarray, limit: float) -> np.ndarray:
        """For clipping that only protects, and that the paper's methods therefore lack."""
        return np.ones_like(lengths) if self.level == "none" else clip_factors(lengths, limit)

    def supported(self, users: Sum) -> np.ndarray:
        """Whether enough rows stand behind each part of a model for it to be summed."""
        if self.level == "none":
            return users.values > 0.01  # a clipped row may count for less than one
        return users.values >= MIN_SUPPORT + min(users.noise, _MAX_SUPPORT_MARGIN)

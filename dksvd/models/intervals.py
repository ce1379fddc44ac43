"""Figures with 95% intervals that allow both for the choice of test rows and for the noise.

The two margins are joined as the root of their squares (Zou and Donner's MOVER).
"""

import math

import numpy as np

from dksvd.base.records import Record

Z = 1.96
_MAX_NOISE_MARGIN = 0.2  # a share that the noise alone could move further is not given
MIN_ROWS_PER_NOISE = 4  # with fewer, a share's denominator is itself mostly noise


class Estimate(Record):
    value: float
    low: float
    high: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high


def bounded(value: float, rows: float, noise: float) -> Estimate | None:
    """A mean of values from 0 to 1, by Wilson's interval. noise is that of the mean."""
    if Z * noise > _MAX_NOISE_MARGIN:
        return None
    shrink = 1 + Z**2 / rows
    middle = (value + Z**2 / (2 * rows)) / shrink
    margin = Z * math.sqrt(value * (1 - value) / rows + (Z / 2 / rows) ** 2) / shrink
    margin += 0.5 / rows if noise else 0  # noisy counts were rounded to whole rows
    below, above = (math.hypot(margin + side * (value - middle), Z * noise) for side in (1, -1))
    return Estimate(value=value, low=max(0, value - below), high=min(1, value + above))


def share(hits: float, misses: float, hit_noise: float, miss_noise: float) -> Estimate | None:
    """hits / (hits + misses), given the standard deviation of the noise in each."""
    rows, row_noise = hits + misses, math.hypot(hit_noise, miss_noise)
    if rows < max(1, MIN_ROWS_PER_NOISE * row_noise):
        return None
    value = hits / rows
    # The noise may have added rows, which would make its own effect seem smaller.
    noise = math.hypot((1 - value) * hit_noise, value * miss_noise) / (rows - row_noise)
    return bounded(value, rows, noise)


def mean_share(shares: list[Estimate]) -> Estimate:
    """The mean of independent shares."""
    values, lows, highs = np.array([(s.value, s.low, s.high) for s in shares]).T
    # Wilson's intervals all lean towards a half, so the mean of many needs even margins.
    mean, margin = values.mean(), np.linalg.norm(highs - lows) / 2 / len(shares)
    lean = np.mean((lows + highs) / 2 - values) / math.sqrt(len(shares))
    return Estimate(
        value=mean,
        low=max(0, mean - margin - max(0, -lean)),
        high=min(1, mean + margin + max(0, lean)),
    )


def auroc(counts: np.ndarray, noise: float, spread: np.ndarray | float) -> Estimate | None:
    """From (2, bins) rows by class and rising score, each count with this much noise."""
    rows, row_noise = counts.sum(axis=1, keepdims=True), noise * math.sqrt(counts.shape[1])
    if rows.min() < max(1, (MIN_ROWS_PER_NOISE + 1) * row_noise):
        return None
    below = (counts.cumsum(axis=1) - counts / 2) / rows
    tied = float(np.clip(counts[1] @ below[0] / rows[1, 0], 0, 1))  # a shared bin counts half
    pairs = _pairs_within_bins(counts) / rows.prod() * bool(noise)  # exact bins are narrow
    area, smooth = (float(np.clip(tied + np.sum(part * pairs), 0, 1)) for part in (spread, 1))
    # How much one more row in each bin would move the area, which gives DeLong's variance.
    influence = (np.stack([1 - below[1], below[0]]) - tied) / rows
    variance, fewest = float((influence**2 * counts).sum()), float(rows.min())
    # As many rows as would give a share this variance. Near 1, DeLong's own is too small.
    effective = min(tied * (1 - tied) / variance, 3 * fewest) if variance > 1e-15 else fewest
    area_noise = noise * float(np.linalg.norm(influence)) / (1 - row_noise / fewest)
    # Rows in one bin may or may not have equal scores, so the interval covers both readings.
    ends = [bounded(reading, effective, area_noise) for reading in (tied, area, smooth)]
    if not (found := [end for end in ends if end]):
        return None
    return Estimate(value=area, low=min(e.low for e in found), high=max(e.high for e in found))


def _pairs_within_bins(counts: np.ndarray) -> np.ndarray:
    """The pairs, beyond half, that a smooth score would put in order within each bin.

    If the second class's share rises steadily by s across a bin of n rows, they number s n² / 12.
    """
    sizes, pairs = counts.sum(axis=0), np.zeros(counts.shape[1])
    if (held := sizes > 0).sum() > 1:
        shares, sizes = counts[1, held] / sizes[held], sizes[held]
        rises = np.gradient(shares, sizes.cumsum() - sizes / 2) * sizes
        steepest = 3 * np.minimum(shares, 1 - shares)  # Fritsch and Carlson's limit
        pairs[held] = np.clip(rises, -steepest, steepest) * sizes**2 / 12
    return pairs

"""The distribution of each number column in the federation."""

import numpy as np
from numpy.typing import ArrayLike

from dksvd.base.records import Array, Tagged


class Quantiles(Tagged):
    """They come from noisy histograms, so the two ends are no row's own value."""

    values: Array  # (columns, levels), at evenly spaced levels from 0 to 1; zero if it is empty
    present: Array  # each column's share of rows with a value
    resolution: Array  # the share of a column's values that the noise can hide in one bin

    def at(self, levels: ArrayLike) -> np.ndarray:
        """(columns, levels). A value that many rows share is repeated exactly."""
        places = np.rint(np.asarray(levels) * (self.values.shape[1] - 1)).astype(int)
        return self.values[:, places]

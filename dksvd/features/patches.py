"""Image features from a patch dictionary."""

import numpy as np

from dksvd.records import Record


class PatchFeatures(Record):
    def apply(self, images: np.ndarray) -> np.ndarray:
        """(rows, height·width·channels) to (rows, features), on the calling thread alone."""
        raise NotImplementedError

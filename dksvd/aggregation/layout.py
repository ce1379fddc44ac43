"""How a single row could show in a sum. A contribution declares it, and the audit searches it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dksvd.models.predictor import FeatureExtractor


@dataclass(frozen=True)
class Block:
    """Consecutive lines of a model, such as one class's atoms, and the rows that can move them."""

    members: np.ndarray  # the rows' numbers
    residuals: np.ndarray  # the direction in which each would move a line; of length one or zero
    users: Sequence[np.ndarray]  # for each line, the places in members of the rows that reach it


@dataclass(frozen=True)
class Layout:
    """The sum holds lines, each a weighted sum of rows as the extractor gives them."""

    extractor: FeatureExtractor
    # From the sum to its lines (lines, extractor.width). By default, further values follow each.
    lines: Callable[[np.ndarray], np.ndarray] | None = None
    centered: bool = False  # whether the rows count as offsets from the mean of their class
    series: str = ""  # sums of one series repeat from step to step, so they can be averaged

    # Where the lines update part of a larger model, and each row reaches only a few of them:
    parameters: np.ndarray | None = None  # (all lines, extractor.width), as all sites have them
    updated: np.ndarray | None = None  # which of those lines this sum holds
    blocks: Callable[[np.ndarray, np.ndarray], list[Block]] | None = None  # from rows and labels

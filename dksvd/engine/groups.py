"""The rows of one person, as --group names them.

Under protection, a sum takes at most one row of each group. Whatever holds for one row then holds
for a whole group: its sensitivity, the support that it gives, and ε.
"""

import numpy as np

from dksvd.data.columns import column_texts, need_column
from dksvd.data.table import Table, value_key
from dksvd.engine.draws import uniform


class Groups:
    """A row with an empty cell in the column is a group of its own."""

    def __init__(self, table: Table, column: str) -> None:
        texts = column_texts(table, need_column(table, column, "--group"))
        self.hashes = texts.hashes(value_key)[texts.codes]  # zero for none
        named = self.hashes != 0
        self.ordinals = number_copies(self.hashes) * named  # each row's place in its group
        _, group, sizes = np.unique(self.hashes, return_inverse=True, return_counts=True)
        self.sizes = np.where(named, sizes[group], 1)  # of each row's group

    def draw(self, keys: np.ndarray, slots: int, *salt: int) -> np.ndarray:
        """Whether each row is its group's row in a sum. The rows of a group share their key.

        Each group draws one of so many slots, which may be empty. Rows of large and small groups
        then have the same chance, so the model's risks still hold for rows. Only a group with more
        rows than slots is thinned further.
        """
        slot = uniform(keys, *salt) * np.maximum(self.sizes, slots)
        return slot.astype(np.int64) == self.ordinals


def number_copies(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal keys come before it."""
    copies = np.zeros(len(keys), np.int64)
    if not np.diff(np.sort(keys)).all():  # without copies, the slower stable sort is spared
        order = np.argsort(keys, kind="stable")
        copies[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return copies

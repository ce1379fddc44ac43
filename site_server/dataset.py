"""A site's rows, which are read again when their source has changed."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dksvd.base.errors import DksvdError, Refusal
from dksvd.data.table import SiteTables, Table

_BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Snapshot:
    table: Table
    test_table: Table | None = None

    @cached_property
    def digest(self) -> str:
        """The same for the same rows in any order, since a database promises none."""
        tables = [table for table in (self.table, self.test_table) if table is not None]
        described = [(t.number_names, tuple(t.texts), len(t), _sum_of_hashes(t)) for t in tables]
        return hashlib.sha256(repr(described).encode()).hexdigest()


class Dataset:
    def __init__(
        self,
        read: Callable[[], SiteTables],
        stamp: Callable[[], object] = lambda: None,
        missing: tuple[str, ...] = (),
    ) -> None:
        """stamp gives unequal values once the source may have changed."""
        self.missing = missing  # the owner's codes for missing values
        self._read, self._take_stamp, self._lock = read, stamp, threading.Lock()
        self._stamp = stamp()
        self._snapshot: Snapshot | None = Snapshot(*read())

    @staticmethod
    def of(table: Table, test_table: Table | None = None) -> "Dataset":
        return Dataset(lambda: (table, test_table))

    def current(self) -> Snapshot:
        with self._lock:
            stamp = self._take_stamp()
            if stamp != self._stamp or self._snapshot is None:
                self._snapshot = None  # old rows must not serve if the new ones cannot be read
                try:
                    self._stamp, self._snapshot = stamp, Snapshot(*self._read())
                except (DksvdError, OSError) as error:
                    raise Refusal("it cannot read its data; its own log says why") from error
            return self._snapshot


def _sum_of_hashes(table: Table) -> int:
    width, total = table.numbers.shape[1], 0
    factors = np.random.PCG64(0).random_raw(width + len(table.texts)) | np.uint64(1)
    text_hashes = [texts.hashes() for texts in table.texts.values()]
    step = max(1, _BLOCK_VALUES // len(factors))
    for start in range(0, len(table), step):
        rows = slice(start, start + step)
        bits = np.fmin(table.numbers[rows], np.inf, dtype=float).view(np.uint64)  # one kind of NaN
        hashes = np.einsum("ij,j->i", bits ^ (bits >> np.uint64(32)), factors[:width])
        for place, texts in enumerate(table.texts.values()):
            hashes += text_hashes[place][texts.codes[rows]] * factors[width + place]
        total += int(((hashes ^ (hashes >> np.uint64(29))) * factors[0]).sum())
    return total % 2**64

"""A site's rows, which are read again when their source has changed."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dksvd.base.errors import DksvdError, Refusal
from dksvd.data.table import SiteTables, Table
from site_server.logs import log

_BLOCK_VALUES = 2**20
_LOG_SECONDS, _POLL_SECONDS = 10, 0.1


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


class StillEncoding(Refusal):
    def __init__(self) -> None:
        super().__init__("it is still encoding its text or images; `train` would wait for it")


class EncodingWatch:
    """Follows the encoding of text or images. How far it is goes only to the owner's log."""

    def __init__(self) -> None:
        self.encoding = self.stopping = False

    @contextmanager
    def __call__(self) -> Iterator[Callable[[int, int], None]]:
        due = 0.0

        def report(done: int, total: int) -> None:
            nonlocal due
            if self.stopping:
                raise CancelledError
            self.encoding = True
            if time.monotonic() > due:
                due = time.monotonic() + _LOG_SECONDS
                log.info("encoding", extra={"fields": {"done": done, "total": total}})

        yield report


class Dataset:
    def __init__(
        self,
        read: Callable[[], SiteTables],
        stamp: Callable[[], object] = lambda: None,
        missing: tuple[str, ...] = (),
        watch: EncodingWatch | None = None,
    ) -> None:
        """stamp gives unequal values once the source may have changed.

        It returns when the rows are read, or when read has begun to encode, which may take hours.
        """
        self.missing = missing  # the owner's codes for missing values
        self.watch = watch or EncodingWatch()
        self._read, self._take_stamp, self._lock = read, stamp, threading.Lock()
        self._begin(stamp())
        with suppress(StillEncoding):
            self._await(self._reading, None)
            self._reading.result()

    @staticmethod
    def of(table: Table, test_table: Table | None = None) -> "Dataset":
        return Dataset(lambda: (table, test_table))

    def current(self, cancelled: threading.Event | None = None) -> Snapshot:
        """Raises StillEncoding, or, if it is given an event, waits for the encoding until then."""
        self._await(self._reading, cancelled)  # The source may change meanwhile.
        self._await(reading := self._refreshed(), cancelled)
        try:
            return reading.result()
        except (DksvdError, OSError) as error:
            raise Refusal("it cannot read its data; its own log says why") from error

    def close(self) -> None:
        """A network must not be running when the process exits."""
        self.watch.stopping = True
        if self.watch.encoding:
            wait([self._reading])

    def _refreshed(self) -> Future[Snapshot]:
        with self._lock:
            if self._reading.done():
                stamp = self._take_stamp()
                if stamp != self._stamp or self._reading.exception():
                    self._begin(stamp)
            return self._reading

    def _begin(self, stamp: object) -> None:
        """The old rows go first: they must not serve if the new ones cannot be read."""
        self._stamp, self._reading = stamp, Future[Snapshot]()
        threading.Thread(target=self._fill, args=[self._reading], daemon=True).start()

    def _fill(self, reading: Future[Snapshot]) -> None:
        try:
            snapshot = Snapshot(*self._read())
        except BaseException as error:
            if self.watch.encoding and not self.watch.stopping:  # Nobody may be waiting to hear.
                log.error("cannot encode the data", extra={"fields": {"cause": str(error)}})
            self.watch.encoding = False
            reading.set_exception(error)
        else:
            self.watch.encoding = False
            reading.set_result(snapshot)

    def _await(self, reading: Future[Snapshot], cancelled: threading.Event | None) -> None:
        while not wait([reading], _POLL_SECONDS).done:
            if self.watch.encoding and (cancelled is None or cancelled.is_set()):
                raise StillEncoding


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

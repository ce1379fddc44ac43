"""Keeping a large table on disk, in files that have no name and that only this user can open."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from dksvd.base.errors import DksvdError
from dksvd.data.table import largest_magnitude
from dksvd.files.source import Array

CELLS_IN_MEMORY = 2**25
TEXT_BYTES_IN_MEMORY = 2**27
FLOAT32_EXACT = 2**24
"""Float32 holds every integer up to this."""


class NeedsFloat64(Exception):
    """A late row would be changed by the float32 in which earlier rows were stored."""


class _Scratch:
    def __init__(self) -> None:
        # /tmp is often memory, and /var/tmp is by convention a disk.
        disk = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
        self.folder = os.environ.get("TMPDIR") or disk
        with self._explained():
            self.file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115

    def write(self, data: memoryview) -> None:
        with self._explained():
            self.file.write(data)
            self.file.flush()

    def mapped(self) -> mmap.mmap:
        """The system frees the file when the last array over this map goes."""
        with self.file, self._explained():
            return mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DksvdError(
                f"Cannot keep a large table in {self.folder}: {error.strerror}. "
                "Set TMPDIR to a folder on a disk with room for it."
            ) from None


class Matrix:
    """Grows by blocks of shape (width, rows). `length` and `cells` are the sizes to expect."""

    def __init__(
        self, dtype: type, width: int, length: int = 0, narrow: bool = False, cells: int = 0
    ) -> None:
        self.dtype, self.width, self.narrow = dtype, width, narrow
        self.expected, self.length = max(cells, width * length), 0
        self.held: list[np.ndarray] = []
        self.scratch: _Scratch | None = None
        self.whole = self._empty(length if self.expected <= CELLS_IN_MEMORY else 0)

    def next_block(self, rows: int) -> np.ndarray:
        """Room to fill and then append. If the length was known, it is never copied again."""
        room = self.whole[:, self.length : self.length + rows]
        return room if room.shape[1] == rows else self._empty(rows)

    def append(self, block: np.ndarray) -> None:
        self.held.append(block)
        self.length += block.shape[1]
        if not self.width or max(self.width * self.length, self.expected) <= CELLS_IN_MEMORY:
            return
        fits = self.narrow and all(map(_fits_float32, self.held))
        if self.scratch is None:
            self.scratch, self.narrow = _Scratch(), fits
        elif self.narrow and not fits:
            raise NeedsFloat64
        while self.held:  # Rows lie together, so that fetching one reads one page.
            stored = np.float32 if fits else self.dtype
            self.scratch.write(self.held.pop(0).T.astype(stored, order="C").data)

    def finish(self) -> np.ndarray:
        """Of shape (rows, width)."""
        if self.scratch:
            stored = np.float32 if self.narrow else self.dtype
            return np.frombuffer(self.scratch.mapped(), stored).reshape(-1, self.width)
        if self.whole.shape[1] == self.length:
            return self.whole.T
        if len(self.held) == 1:
            return self.held[0].T
        return np.concatenate(self.held, axis=1, out=self._empty(self.length)).T

    def _empty(self, rows: int) -> np.ndarray:
        return np.empty((self.width, rows), self.dtype)


def _fits_float32(numbers: np.ndarray) -> bool:
    if largest_magnitude(numbers) <= FLOAT32_EXACT:
        return True
    large = numbers[np.abs(numbers) > FLOAT32_EXACT]
    with np.errstate(over="ignore"):
        return bool((large.astype(np.float32) == large).all())


class Spool:
    """Blocks of Arrow columns, as they were read."""

    def __init__(self) -> None:
        self.blocks: list[list[Array]] = []
        self.size, self.spilled = 0, 0
        self.scratch: _Scratch | None = None

    def append(self, columns: list[Array]) -> None:
        self.size += sum(column.get_total_buffer_size() for column in columns)
        if self.size <= TEXT_BYTES_IN_MEMORY:
            self.blocks.append(columns)
            return
        batch, sink = pa.record_batch(columns, [""] * len(columns)), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write(batch)
        self.scratch, self.spilled = self.scratch or _Scratch(), self.spilled + 1
        self.scratch.write(memoryview(sink.getvalue()))

    def finish(self) -> list[list[Array]]:
        if self.scratch:
            file = pa.BufferReader(pa.py_buffer(self.scratch.mapped()))
            for _ in range(self.spilled):
                self.blocks += [batch.columns for batch in pa.ipc.open_stream(file)]
        return self.blocks

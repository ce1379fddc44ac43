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
    """Grows by blocks of rows, each given as its columns. `cells` is the size to expect."""

    def __init__(self, dtype: type, narrow: bool = False, cells: int = 0) -> None:
        self.dtype, self.narrow, self.expected = dtype, narrow, cells
        self.held: list[list[np.ndarray]] = []
        self.lengths: list[int] = []
        self.cells = self.width = 0
        self.scratch: _Scratch | None = None

    def append(self, columns: list[np.ndarray], length: int) -> None:
        self.held.append(columns)
        self.lengths.append(length)
        self.width, self.cells = len(columns), self.cells + length * len(columns)
        if not columns or max(self.cells, self.expected) <= CELLS_IN_MEMORY:
            return
        fits = self.narrow and all(_fits_float32(part) for block in self.held for part in block)
        if self.scratch is None:
            self.scratch, self.narrow = _Scratch(), fits
            self.dtype = np.float32 if fits else self.dtype
        elif self.narrow and not fits:
            raise NeedsFloat64
        while self.held:  # Rows lie together, so that fetching one reads one page.
            stacked: np.ndarray = np.array(self.held.pop(0), self.dtype, order="F")
            self.scratch.write(stacked.T.data)

    def blocks(self) -> Iterator[list[np.ndarray]]:
        if self.scratch is None:
            return iter(self.held)
        return (list(part.T) for part in np.split(self.finish(), np.cumsum(self.lengths[:-1])))

    def finish(self) -> np.ndarray:
        shape = sum(self.lengths), self.width
        if self.scratch:
            return np.frombuffer(self.scratch.mapped(), self.dtype).reshape(shape)
        matrix: np.ndarray = np.empty(shape, self.dtype, order="F")
        for column, parts in zip(matrix.T, zip(*self.held, strict=True), strict=True):
            np.concatenate(parts, out=column)
        return matrix


def _fits_float32(numbers: np.ndarray) -> bool:
    if numbers.dtype == np.float32 or largest_magnitude(numbers) <= FLOAT32_EXACT:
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

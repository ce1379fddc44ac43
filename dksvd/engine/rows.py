"""A table's rows as steps see them: sampled, and converted on demand.

A row's part and batches follow from a hash of its content, not from its place in a file. So they
are the same however the rows are divided among sites, unless many rows are copies of each other.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from dksvd.data.columns import need_column
from dksvd.data.encoding import EncodedTable, Encoding
from dksvd.data.table import Table
from dksvd.engine.draws import uniform
from dksvd.engine.groups import Groups, number_copies
from dksvd.engine.job import Job
from dksvd.models.predictor import FeatureExtractor, Predictor
from dksvd.sparse.threads import map_blocks

_BLOCK_VALUES = 2**18  # converted at once by one thread
_MAX_KEPT_VALUES = 2**25  # converted rows that are kept for the next step
_BATCH_DRAW, _GROUP_DRAW = 1, 2  # salts, which make the draws independent of each other


def batch_limit(width: int) -> int:
    """The most rows, in the whole federation, that one step should convert at once."""
    return min(65_536, max(4096, 2**24 // width))


class Source:
    """One table under one encoding."""

    def __init__(self, table: Table, encoding: Encoding, job: Job, groups: Groups | None) -> None:
        self.encoded, self.job, self.groups = EncodedTable(table, encoding), job, groups
        self.block = max(64, _BLOCK_VALUES // encoding.width)
        label = encoding.columns.label  # by name: a position may mean another column in a test file
        column = None if label is None else need_column(table, label, "--label")
        unlabelled = np.zeros(len(table), np.int32)
        self.labels = unlabelled if column is None else encoding.labels(table, column)
        self._extracted: tuple[FeatureExtractor, np.ndarray] | None = None

    @cached_property
    def _hashed(self) -> tuple[np.ndarray, int]:
        factors = np.random.PCG64(0).random_raw(self.encoded.encoding.width + 2) | np.uint64(1)

        def hashed(part: slice) -> np.ndarray:
            with np.errstate(over="ignore"):
                values = np.fmin(self.encoded.matrix(part), np.inf, dtype=np.float32)
            return np.einsum("ij,j->i", values.view(np.uint32), factors[2:])

        parts = map_blocks(hashed, len(self.labels), self.block)
        keys = np.concatenate([np.zeros(0, np.uint64), *parts])
        keys += self.labels.astype(np.uint64) * factors[0]
        # Copies of a row are numbered, or a table of few distinct rows would lose some whole.
        # They are numbered within their group, so that removing a group moves no other row.
        keys += self.groups.hashes if self.groups else 0
        copies = number_copies(keys)
        keys += copies.astype(np.uint64) * factors[1]
        ungrouped = copies[self.groups.hashes == 0] if self.groups else copies
        return keys, int(np.count_nonzero(ungrouped))

    @property
    def copies(self) -> int:
        """Rows outside any group that repeat an earlier row."""
        return self._hashed[1]

    def keys(self, salt: int) -> np.ndarray:
        return self._hashed[0] + np.uint64(salt) if salt else self._hashed[0]

    def group_keys(self, salt: int) -> np.ndarray:
        """What decides each row's part. The rows of a group share it, at every site."""
        if self.groups is None:
            return self.keys(salt)
        return np.where(self.groups.hashes == 0, self.keys(salt), self.groups.hashes)

    def in_sum(self, slots: int, step: int) -> np.ndarray:
        """Whether each row may count in a sum of this step."""
        if self.groups is None or not self.job.protected:
            return np.ones(len(self.labels), bool)
        return self.groups.draw(self.group_keys(0), slots, self.job.seed, _GROUP_DRAW, step)

    def extracted(self, extractor: FeatureExtractor) -> np.ndarray:
        """The features of all rows, such as those of images. They cost too much to repeat."""
        if self._extracted is None or self._extracted[0] is not extractor:
            parts = map_blocks(
                lambda part: extractor.apply(self.encoded.matrix(part)),
                len(self.labels),
                self.block,
            )
            self._extracted = (
                extractor,
                np.concatenate([np.empty((0, extractor.width), "f"), *parts]),
            )
        return self._extracted[1]


class Rows:
    """Some of a site's labelled rows. The arrays that it returns must not be changed."""

    def __init__(
        self, source: Source, index: np.ndarray, extractor: FeatureExtractor | None, salt: int
    ) -> None:
        self._source, self._index, self._extractor, self._salt = source, index, extractor, salt
        self.labels: np.ndarray = source.labels[index]
        self._kept: dict[type, tuple[FeatureExtractor, np.ndarray]] = {}
        self._within: tuple[Rows, np.ndarray | slice] | None = None

    def __len__(self) -> int:
        return len(self._index)

    @property
    def index(self) -> np.ndarray:
        """Where the rows are in their table."""
        return self._index

    def take(self, chosen: np.ndarray | slice) -> "Rows":
        rows = Rows(self._source, self._index[chosen], self._extractor, self._salt)
        rows._within = self, chosen
        return rows

    def sample(self, rate: float | np.ndarray, step: int) -> "Rows":
        """Each row with this chance, or its class's, drawn anew for each step."""
        if np.all(rate >= 1):
            return self
        draws = uniform(self._keys, self._source.job.seed, _BATCH_DRAW, step)
        drawn = np.flatnonzero(draws < np.max(rate))
        if isinstance(rate, np.ndarray):
            drawn = drawn[draws[drawn] < rate[self.labels[drawn]]]
        return self.take(drawn)

    @cached_property
    def _keys(self) -> np.ndarray:
        return self._source.keys(self._salt)[self._index]

    def one_per_group(self, slots: int, step: int) -> "Rows":
        return self.take(np.flatnonzero(self._source.in_sum(slots, step)[self._index]))

    def blocks(self, size: int = 8192) -> Iterator["Rows"]:
        for start in range(0, len(self), size):
            yield self.take(slice(start, start + size))

    def features(self) -> np.ndarray:
        """The encoded columns with NaN where missing, or the state's features of them."""
        if self._extractor is None:
            return self._source.encoded.matrix(self._index)
        return self._source.extracted(self._extractor)[self._index]

    def extracted(self, extractor: FeatureExtractor) -> np.ndarray:
        """extractor.apply(features). The result is kept for the next step, unless it is large."""
        if self._within and self._within[0]._keeps(extractor):
            whole, chosen = self._within
            return whole.extracted(extractor)[chosen]
        if (kept := self._kept.get(type(extractor))) and kept[0] is extractor:
            return kept[1]
        rows = self._filled(
            lambda part: extractor.apply(self.take(part).features()), extractor.width
        )
        if self._keeps(extractor):
            self._kept[type(extractor)] = extractor, rows
        return rows

    def scores(self, predictor: Predictor) -> np.ndarray:
        """(rows, classes). Each block is extracted and scored while it is in the cache."""
        extractor = predictor.extractor
        return self._filled(
            lambda part: predictor.scores(extractor.apply(self.take(part).features())),
            extractor.width,
        )

    def _filled(self, make: Callable[[slice], np.ndarray], width: int) -> np.ndarray:
        """make(part) for each block of the rows, on all threads. It works on so many features."""
        # This also fills the source's cache, which the threads would each fill for themselves.
        first = make(slice(0))
        rows = np.empty((len(self), first.shape[1]), first.dtype)

        def work(part: slice) -> None:
            rows[part] = make(part)

        map_blocks(work, len(self), min(self._source.block, max(64, 2 * _BLOCK_VALUES // width)))
        return rows

    def _keeps(self, extractor: FeatureExtractor) -> bool:
        return len(self) * extractor.width <= _MAX_KEPT_VALUES

"""A site's own rows, as steps see them: split into parts, sampled, and converted on demand.

A row's part and batches follow from a hash of its content, not from its place in a file. So they
are the same however the rows are divided among sites, unless many rows are copies of each other.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dksvd.data.columns import need_column
from dksvd.data.encoding import UNKNOWN, EncodedTable, Encoding
from dksvd.data.schema import Schema
from dksvd.data.table import Table
from dksvd.engine.draws import uniform
from dksvd.engine.groups import Groups, number_copies
from dksvd.engine.job import Job
from dksvd.engine.state import Census, State
from dksvd.models.patches import PatchFeatures
from dksvd.models.scaler import Scaler
from dksvd.sparse.threads import map_blocks

Part = Literal["train", "validation", "learning", "test"]
"""learning is train and validation together."""

_BLOCK_VALUES = 2**18
_KEPT_VALUES = 2**25
_MIN_TO_SPARE = 12  # a smaller class needs all its rows for training


def batch_limit(width: int) -> int:
    """The most rows, in the whole federation, that one step should convert at once."""
    return min(65_536, max(4096, 2**24 // width))


class _Source:
    """One table under one encoding."""

    def __init__(self, table: Table, encoding: Encoding, job: Job, groups: Groups | None) -> None:
        self.encoded, self.job, self.groups = EncodedTable(table, encoding), job, groups
        self.block = max(64, _BLOCK_VALUES // encoding.width)
        label = encoding.columns.label  # by name: a position may mean another column in a test file
        column = None if label is None else need_column(table, label, "--label")
        unlabelled = np.zeros(len(table), np.int32)
        self.labels = unlabelled if column is None else encoding.labels(table, column)
        self._patched: tuple[PatchFeatures, np.ndarray] | None = None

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
        return self.groups.draw(self.group_keys(0), slots, self.job.seed, 2, step)

    def features(self, index: np.ndarray, patches: PatchFeatures | None) -> np.ndarray:
        return self.encoded.matrix(index) if patches is None else self.patched(patches)[index]

    def patched(self, patches: PatchFeatures) -> np.ndarray:
        """Image features of all rows. They cost too much to compute at each step."""
        if self._patched is None or self._patched[0] is not patches:
            parts = map_blocks(
                lambda part: patches.apply(self.encoded.matrix(part)), len(self.labels), self.block
            )
            self._patched = patches, np.concatenate(parts)
        return self._patched[1]


class Rows:
    """Some of a site's labelled rows. The arrays that it returns must not be changed."""

    def __init__(
        self, source: _Source, index: np.ndarray, patches: PatchFeatures | None, salt: int
    ) -> None:
        self._source, self._index, self.patches, self._salt = source, index, patches, salt
        self.labels: np.ndarray = source.labels[index]
        self._embedded: tuple[Scaler, np.ndarray] | None = None
        self._within: tuple[Rows, np.ndarray | slice] | None = None

    def __len__(self) -> int:
        return len(self._index)

    def take(self, chosen: np.ndarray | slice) -> "Rows":
        rows = Rows(self._source, self._index[chosen], self.patches, self._salt)
        rows._within = self, chosen
        return rows

    def sample(self, rate: float | np.ndarray, step: int) -> "Rows":
        """Each row with this chance, or its class's, drawn anew for each step."""
        if np.all(rate >= 1):
            return self
        draws = uniform(self._keys, self._source.job.seed, 1, step)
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

    def raw(self) -> np.ndarray:
        """(rows, encoding.width), NaN where missing."""
        return self._source.encoded.matrix(self._index)

    def scaled(self, scaler: Scaler) -> np.ndarray:
        """(rows, scaler.width) of length one. Kept for the next step, unless large."""
        if self._within and self._within[0]._keeps(scaler):
            whole, chosen = self._within
            return whole.scaled(scaler)[chosen]
        if self._embedded and self._embedded[0] is scaler:
            return self._embedded[1]
        rows = np.empty((len(self), scaler.width), np.float32)
        if self.patches:
            self._source.patched(self.patches)  # it uses the threads, so not from within one

        def work(part: slice) -> None:
            rows[part] = scaler.apply(self._source.features(self._index[part], self.patches))

        map_blocks(work, len(self), self._source.block)
        self._embedded = (scaler, rows) if self._keeps(scaler) else None
        return rows

    def _keeps(self, scaler: Scaler) -> bool:
        return len(self) * scaler.width <= _KEPT_VALUES


@dataclass
class Site:
    """A job and the rows that one site brings to it."""

    job: Job
    table: Table
    test_table: Table | None = None  # evaluated on in place of a share of table
    sites: int = 1
    name: str = ""
    tell_owner: Callable[[str], None] = lambda notice: None  # stays at the site
    _kept: dict[str, tuple[Any, Any]] = field(default_factory=dict, init=False, repr=False)

    def keep(self, name: str, basis: object, make: Callable[[], Any]) -> Any:
        """make(), reused for as long as the same basis object is given."""
        if name not in self._kept or self._kept[name][0] is not basis:
            self._kept[name] = basis, make()
        return self._kept[name][1]

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.table)

    @cached_property
    def groups(self) -> Groups | None:
        return None if self.job.group is None else Groups(self.table, self.job.group)

    @property
    def unit(self) -> str:
        """What counts once in a sum."""
        return "group" if self.job.group is not None and self.job.protected else "row"

    @cached_property
    def one_per_group(self) -> np.ndarray | slice:
        """The rows of the table that may count in a sum before there is an encoding."""
        if self.groups is None or not self.job.protected:
            return slice(None)
        return self.groups.draw(self.groups.hashes, 1, self.job.seed)

    def source(self, encoding: Encoding) -> _Source:
        return self.keep(
            "source", encoding, lambda: _Source(self.table, encoding, self.job, self.groups)
        )

    def _test_source(self, encoding: Encoding) -> _Source | None:
        def make() -> _Source | None:
            if (table := self.test_table) is None:
                return None
            groups = Groups(table, self.job.group or "") if self.unit == "group" else None
            return _Source(table, encoding, self.job, groups)

        return self.keep("own test", encoding, make)

    def unknown_test_rows(self, state: State) -> int:
        """Those that count in a sum."""
        assert state.census is not None
        if (source := self._test_source(state.encoding)) is None:
            return 0
        return int((source.labels[source.in_sum(state.census.group_slots, 0)] == UNKNOWN).sum())

    def rows(self, state: State, part: Part) -> Rows:
        """The rows that may count in this step's sums. Held-out rows are the same at each step."""
        assert state.census is not None
        rows, step = self.all_rows(state, part), state.step * (part in ("train", "learning"))
        return rows.one_per_group(state.census.group_slots, step) if self.unit == "group" else rows

    def all_rows(self, state: State, part: Part) -> Rows:
        """For what stays at the site, since a group may have many of these."""
        census = state.census
        assert census is not None
        return self.keep(part, state.patches or census, lambda: self._split(state, census, part))

    def _split(self, state: State, census: Census, part: Part) -> Rows:
        # Sites number their copies of a row alike. Unless each adds a salt of its own, the first
        # copy at every site would fall in the same part, and the test rows would be few kinds.
        salt = zlib.crc32(self.name.encode()) if census.many_copies else 0
        source = self.source(state.encoding)
        if part == "test" and (own := self._test_source(state.encoding)):
            return Rows(own, np.flatnonzero(own.labels >= 0), state.patches, salt)
        tested = census.test_share if self.test_table is None else 0.0
        held = tested + census.validation_share
        low, high = {
            "test": (0, tested),
            "validation": (tested, held),
            "learning": (tested, 1),
            "train": (held, 1),
        }[part]
        labelled = np.flatnonzero(source.labels >= 0)
        draws = uniform(source.group_keys(salt)[labelled], self.job.seed)
        if self.job.group is None:
            draws[census.counts[source.labels[labelled]] < _MIN_TO_SPARE] = held
        return Rows(source, labelled[(low <= draws) & (draws < high)], state.patches, salt)

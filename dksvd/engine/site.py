"""A job and the rows that one site brings to it, split into parts."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dksvd.data.encoding import MISSING, UNKNOWN, Encoding
from dksvd.data.schema import Schema
from dksvd.data.table import Table
from dksvd.engine.draws import uniform
from dksvd.engine.groups import Groups
from dksvd.engine.job import Job
from dksvd.engine.rows import Rows, Source
from dksvd.engine.state import Census, State
from dksvd.models.predictor import FeatureExtractor

Part = Literal["train", "validation", "learning", "test"]
"""learning is train and validation together."""

_MIN_ROWS_TO_SPLIT = 12  # a smaller class needs all its rows for training
_FOLD_DRAW = 3  # a salt, which makes the folds independent of the other draws


@dataclass
class Site:
    job: Job
    table: Table
    test_table: Table | None = None  # evaluated on in place of a share of table
    sites: int = 1
    name: str = ""
    tell_owner: Callable[[str], None] = lambda notice: None  # stays at the site
    names: tuple[str, ...] = ()  # of all the sites, in an order that they share
    shares_figures: bool = True  # whether figures on this site's own rows may be given
    held_out: np.ndarray | None = None  # in a fold, the rows that count as having no label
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

    def source(self, encoding: Encoding) -> Source:
        def make() -> Source:
            source = Source(self.table, encoding, self.job, self.groups)
            if self.held_out is not None:
                source.labels = np.where(self.held_out, MISSING, source.labels)
            return source

        return self.keep("source", encoding, make)

    def _test_source(self, encoding: Encoding) -> Source | None:
        def make() -> Source | None:
            if (table := self.test_table) is None:
                return None
            groups = Groups(table, self.job.group or "") if self.unit == "group" else None
            return Source(table, encoding, self.job, groups)

        return self.keep("own test", encoding, make)

    def unknown_test_rows(self, state: State) -> int:
        """Those that count in a sum."""
        if (source := self._test_source(state.encoding)) is None:
            return 0
        return int((source.labels[source.in_sum(state[Census].group_slots, 0)] == UNKNOWN).sum())

    def rows(self, state: State, part: Part) -> Rows:
        """The rows that may count in this step's sums. Held-out rows are the same at each step."""
        rows, step = self.all_rows(state, part), state.step * (part in ("train", "learning"))
        return rows.one_per_group(state[Census].group_slots, step) if self.unit == "group" else rows

    def all_rows(self, state: State, part: Part) -> Rows:
        """For what stays at the site, since a group may have many of these."""
        basis = state.get(FeatureExtractor) or state[Census]
        return self.keep(part, basis, lambda: self._split(state, part))

    def folds(self, state: State, count: int) -> np.ndarray:
        """The fold of each row of the table. A group's rows share one."""
        keys = self.source(state.encoding).group_keys(self._salt(state[Census]))
        return (uniform(keys, self.job.seed, _FOLD_DRAW) * count).astype(int)

    def _salt(self, census: Census) -> int:
        # Sites number their copies of a row alike. Unless each adds a salt of its own, the first
        # copy at every site would fall in the same part, and the test rows would be few kinds.
        return zlib.crc32(self.name.encode()) if census.many_copies else 0

    def _split(self, state: State, part: Part) -> Rows:
        census, extractor = state[Census], state.get(FeatureExtractor)
        source, salt = self.source(state.encoding), self._salt(census)
        if part == "test" and (own := self._test_source(state.encoding)):
            return Rows(own, np.flatnonzero(own.labels >= 0), extractor, salt)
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
            draws[census.counts[source.labels[labelled]] < _MIN_ROWS_TO_SPLIT] = held
        return Rows(source, labelled[(low <= draws) & (draws < high)], extractor, salt)

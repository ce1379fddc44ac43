"""The audit's rows: all sites' in one sequence, of which some are held out as the control."""

from collections.abc import Mapping, Sequence

import numpy as np

from dksvd.audit.matching import neighbours
from dksvd.audit.verdict import FOUND_RATIO, MIN_HELD_OUT
from dksvd.base.errors import DksvdError
from dksvd.data.encoding import EncodedTable, Encoding
from dksvd.data.schema import Schema
from dksvd.data.table import SiteTables, Table
from dksvd.engine.groups import Groups
from dksvd.engine.job import Job
from dksvd.engine.offers import label_column
from dksvd.engine.state import State
from dksvd.models.predictor import FeatureExtractor
from dksvd.models.scaler import Moments, make_scaler

_ONE_IN, _MAX_HELD_OUT = 5, 2000


class AllRows:
    """Every site's rows as the predictors take them, those without a usable label included."""

    def __init__(self, tables: Sequence[Table], job: Job, state: State) -> None:
        features = [EncodedTable(table, state.encoding).matrix(slice(None)) for table in tables]
        if extractor := state.get(FeatureExtractor):
            features = [extractor.apply_in_blocks(part) for part in features]
        self.features = np.concatenate(features)
        self.labels = np.concatenate([_labels(table, job, state.encoding) for table in tables])
        self._latest: tuple[FeatureExtractor, np.ndarray] | None = None

    def seen_by(self, extractor: FeatureExtractor) -> np.ndarray:
        if self._latest is None or self._latest[0] is not extractor:
            self._latest = extractor, extractor.apply_in_blocks(self.features).astype(np.float32)
        return self._latest[1]

    def offsets(self, extractor: FeatureExtractor) -> np.ndarray:
        """Each row less the mean of its class."""
        offsets = self.seen_by(extractor).copy()
        for label in np.unique(self.labels):
            offsets[self.labels == label] -= offsets[self.labels == label].mean(axis=0)
        return offsets


def _labels(table: Table, job: Job, encoding: Encoding) -> np.ndarray:
    column = label_column(Schema(table), job)
    return np.zeros(len(table), int) if column is None else encoding.labels(table, column)


def choose_held_out(tables: Sequence[Table], job: Job, state: State) -> np.ndarray:
    """Whether each row is held out: a fifth of each class, so the rarest classes stay whole.

    A row takes its group and its near copies along. A copy left in training would make the control
    match as well as any leaked row, and so hide the leak.
    """
    rows = AllRows(tables, job, state)
    scaled, turn = rows.seen_by(make_scaler(state[Moments])), np.empty(len(rows.labels))
    random = np.random.default_rng(job.seed)
    for label in np.unique(rows.labels):
        members = random.permutation(np.flatnonzero(rows.labels == label))
        turn[members] = np.arange(1, len(members) + 1) / len(members)
    quota = min(_MAX_HELD_OUT, int((turn <= 1 / _ONE_IN).sum()))
    if quota < MIN_HELD_OUT:
        raise DksvdError(
            f"there are too few rows to audit: a fifth of each class makes {quota}, and the "
            f"control needs {MIN_HELD_OUT}"
        )
    chosen = np.argsort(turn, kind="stable")[:quota]
    nearest, distances = neighbours(scaled[chosen], scaled)
    groups, held = _groups(tables, job), np.zeros(len(turn), bool)
    for row, near, distance in zip(chosen, nearest, distances, strict=True):
        if held.sum() < quota:
            held |= np.isin(groups, groups[[row, *near[distance < FOUND_RATIO * distance[-1]]]])
    return held


def _groups(tables: Sequence[Table], job: Job) -> np.ndarray:
    """A number for each row, which only the rows of one --group share."""
    own = np.arange(1, 1 + sum(map(len, tables)), dtype=np.uint64)
    if job.group is None:
        return own
    hashes = np.concatenate([Groups(table, job.group).hashes for table in tables])
    return np.where(hashes == 0, own, hashes)


def without(sites: Mapping[str, SiteTables], held: np.ndarray) -> dict[str, SiteTables]:
    ends = np.cumsum([len(table) for table, _ in sites.values()])
    return {
        name: (table.take(np.flatnonzero(~out)), test)
        for (name, (table, test)), out in zip(sites.items(), np.split(held, ends[:-1]), strict=True)
    }

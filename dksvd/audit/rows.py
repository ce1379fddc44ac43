"""The audit's rows: all sites' in one sequence, of which some are held out as the control."""

from collections.abc import Mapping, Sequence

import numpy as np

from dksvd.audit.matching import neighbours
from dksvd.audit.verdict import FOUND_RATIO, MIN_HELD_OUT
from dksvd.base.errors import DksvdError
from dksvd.data.columns import column_texts, need_column
from dksvd.data.schema import Schema
from dksvd.data.table import SiteTables, Table, value_key
from dksvd.engine.job import Job
from dksvd.engine.offers import label_column
from dksvd.pipeline.model import Model
from dksvd.sparse.dictionary import unit_rows

_ONE_IN, _MAX_HELD_OUT = 5, 2000


class AllRows:
    """The rows as the dictionary sees them, those without a usable label included."""

    def __init__(self, tables: Sequence[Table], model: Model) -> None:
        self.scaler = model.classifier.scaler
        self.scaled = np.concatenate([rows for table in tables for rows in model.scaled(table)])
        self.labels = np.concatenate([_labels(table, model) for table in tables])

    def offsets(self) -> np.ndarray:
        """The direction of each row from the mean of its class."""
        offsets = self.scaled.copy()
        for label in np.unique(self.labels):
            offsets[self.labels == label] -= offsets[self.labels == label].mean(axis=0)
        return unit_rows(offsets)


def _labels(table: Table, model: Model) -> np.ndarray:
    column = label_column(Schema(table), model.job)
    return np.zeros(len(table), int) if column is None else model.encoding.labels(table, column)


def choose_held_out(tables: Sequence[Table], job: Job, rows: AllRows) -> np.ndarray:
    """Whether each row is held out: a fifth of each class, so the rarest classes stay whole.

    A row takes its group and its near copies along. A copy left in training would make the control
    match as well as any leaked row, and so hide the leak.
    """
    turn = np.empty(len(rows.labels))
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
    nearest, distances = neighbours(rows.scaled[chosen], rows.scaled)
    groups, held = _groups(tables, job), np.zeros(len(turn), bool)
    for row, near, distance in zip(chosen, nearest, distances, strict=True):
        if held.sum() < quota:
            held |= np.isin(groups, groups[[row, *near[distance < FOUND_RATIO * distance[-1]]]])
    return held


def _groups(tables: Sequence[Table], job: Job) -> np.ndarray:
    """A number for each row, which only the rows of one --group share."""
    own = -1 - np.arange(sum(map(len, tables)))
    if job.group is None:
        return own
    numbers: dict[str, int] = {}
    parts = []
    for table in tables:
        texts = column_texts(table, need_column(table, job.group, "--group"))
        known = [numbers.setdefault(value_key(value), len(numbers)) for value in texts.values]
        parts.append(np.array([*known, -1])[texts.codes])
    groups = np.concatenate(parts)
    return np.where(groups < 0, own, groups)


def without(sites: Mapping[str, SiteTables], held: np.ndarray) -> dict[str, SiteTables]:
    ends = np.cumsum([len(table) for table, _ in sites.values()])
    return {
        name: (table.take(np.flatnonzero(~out)), test)
        for (name, (table, test)), out in zip(sites.items(), np.split(held, ends[:-1]), strict=True)
    }

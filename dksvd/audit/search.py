"""Matching the vectors of one step against rows and residuals.

Nothing here knows which rows are held out, so chance favours neither kind.
"""

from collections import Counter, defaultdict

import numpy as np

from dksvd.aggregation.layout import Block
from dksvd.audit.matching import Best, neighbours
from dksvd.audit.views import AVERAGES, AXES, View
from dksvd.sparse.dictionary import unit_rows
from dksvd.sparse.threads import map_blocks

ROWS, RESIDUALS = "rows", "residuals"

_AXES = 4
_SHORTLIST, _SHORTLIST_PAIRS = 16, 2**17


def _leading_axes(vectors: np.ndarray) -> np.ndarray:
    if len(vectors) > vectors.shape[1]:
        return np.linalg.eigh(vectors.T @ vectors)[1][:, -_AXES:].T
    return np.linalg.eigh(vectors @ vectors.T)[1][:, -_AXES:].T @ vectors


class Search:
    """The best match so far for each row, by view and by target."""

    def __init__(self, sites: np.ndarray) -> None:
        """sites gives the number of each row's site."""
        self.best: dict[tuple[str, str], Best] = defaultdict(lambda: Best.none(len(sites)))
        self.vectors: Counter[str] = Counter()
        self._sites = sites

    def against_all(
        self, views: list[View], target: str, targets: np.ndarray, rows: np.ndarray | None = None
    ) -> None:
        """targets has a unit vector for each of these rows, or else for every row."""
        of_view = np.repeat(np.arange(len(views)), [len(view.vectors) for view in views])
        nearest, distances = neighbours(unit_rows(np.vstack([s.vectors for s in views])), targets)
        matched = nearest[:, 0] if rows is None else rows[nearest[:, 0]]
        is_foreign = self._foreign(views)[of_view, self._sites[matched]]
        for place, view in enumerate(views):
            self.vectors[view.name] += len(view.vectors)
            own = is_foreign & (of_view == place)
            self.best[view.name, target].note(matched[own], distances[own])

    def against_users(
        self, views: list[View], lines: np.ndarray, blocks: list[Block], rows: np.ndarray
    ) -> None:
        """Each vector is one of these lines, so it can only show a row that reaches it."""
        for view in views:
            self.vectors[view.name] += len(lines)
        starts = np.cumsum([0, *(len(block.users) for block in blocks)])
        numbers = np.searchsorted(starts, lines, "right") - 1
        for number in np.unique(numbers):
            block, own = blocks[number], numbers == number
            users = [block.users[line] for line in lines[own] - starts[number]]
            vectors = np.stack([unit_rows(view.vectors[own]) for view in views], axis=1)
            for target, targets in (ROWS, rows[block.members]), (RESIDUALS, block.residuals):
                self._shortlist(views, vectors, users, target, targets, block.members)
            # A row moves several lines of a block, and their leading axes gather its parts.
            averages = [view for view in views if view.name == AVERAGES]
            axes = [View(AXES, _leading_axes(a.vectors[own]), a.viewer) for a in averages]
            self.against_all(axes, RESIDUALS, block.residuals, block.members)

    def _foreign(self, views: list[View]) -> np.ndarray:
        """(views, sites): whether that site's rows are hidden from the viewer."""
        foreign = np.ones((len(views), self._sites[-1] + 1), bool)
        for own, view in zip(foreign, views, strict=True):
            own[[*view.viewer]] = False
        return foreign

    def _shortlist(
        self,
        views: list[View],
        vectors: np.ndarray,
        users: list[np.ndarray],
        target: str,
        targets: np.ndarray,
        members: np.ndarray,
    ) -> None:
        """Compare every vector with its line's users, and each view's best with the whole block.

        vectors is (lines, views, features).
        """
        foreign = self._foreign(views).T[self._sites[members]]
        cosines = np.empty(vectors.shape[:2], np.float32)

        def work(part: slice) -> None:
            for line, using in enumerate(users[part], part.start):
                near = np.abs(targets.take(using, axis=0) @ vectors[line].T) * foreign[using]
                cosines[line] = near.max(axis=0, initial=0)

        map_blocks(work, len(users), 16)
        count = max(_SHORTLIST, _SHORTLIST_PAIRS // len(targets))
        for name in dict.fromkeys(view.name for view in views):
            own = np.flatnonzero([view.name == name for view in views])
            # One view of each line, or one row's many views would fill the list.
            chosen = own[cosines[:, own].argmax(axis=1)]
            lines = np.argsort(-cosines[np.arange(len(chosen)), chosen])[:count]
            nearest, distances = neighbours(vectors[lines, chosen[lines]], targets)
            is_foreign = foreign[nearest[:, 0], chosen[lines]]
            self.best[name, target].note(members[nearest[is_foreign, 0]], distances[is_foreign])

"""Matching the vectors of one step against rows and residuals.

Nothing here knows which rows are held out, so chance favours neither kind.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from dksvd.audit.matching import Best, neighbours
from dksvd.audit.rows import AllRows
from dksvd.audit.views import AVERAGES, AXES, Sight
from dksvd.engine.job import Job
from dksvd.engine.state import State
from dksvd.sparse.dictionary import Dictionary, unit_rows
from dksvd.sparse.threads import map_blocks

ROWS, RESIDUALS = "rows", "residuals"

_RIVALS = 10_000  # in all groups together
_MIN_RESIDUAL = 1e-6  # squared; a smaller one is rounding, and has no direction
_AXES = 4
_SHORTLIST, _SHORTLIST_PAIRS = 16, 2**17


@dataclass(frozen=True)
class _Group:
    """The rows that can pull on one group of atoms."""

    members: np.ndarray
    rows: np.ndarray
    residuals: np.ndarray  # of length one or zero
    users: list[np.ndarray]  # for each atom, places in members


class Coded:
    """All rows coded as the sites code theirs in one step."""

    def __init__(self, rows: AllRows, job: Job, state: State, thinning: float) -> None:
        assert state.classifier is not None
        classifier = state.classifier
        dictionary, coded, width = classifier.dictionary, rows.scaled, classifier.scaler.width
        if (stacked := getattr(state.memory, "stacked", None)) is not None:
            labels = rows.labels[:, None] == np.arange(len(classifier.sizes))
            coded = np.hstack([coded, np.float32(math.sqrt(job.gamma)) * labels])
            dictionary = Dictionary(stacked)
        codes = dictionary.code(coded, math.ceil(classifier.sparsity / thinning))
        self.atoms, self.starts = unit_rows(dictionary.atoms[:, :width]), dictionary.starts
        self.groups: dict[int, _Group] = {}
        # Besides a class's own rows, those that it fits nearly best pull on its atoms.
        fit = codes.residual + np.float32(1e-3)
        fit /= fit.min(axis=1, keepdims=True)
        for group in np.flatnonzero(np.diff(self.starts)):
            belongs = (rows.labels == group) | (len(self.starts) == 2)
            order = np.argsort(np.where(belongs, 0, fit[:, group]))
            members = order[: belongs.sum() + max(64, _RIVALS // fit.shape[1])]
            index, value = codes.index[members, group], codes.value[members, group]
            ends = np.arange(len(members) + 1) * index.shape[1]
            x = csr_matrix((value.ravel(), index.ravel(), ends), (len(members), len(self.atoms)))
            x.eliminate_zeros()
            own = rows.scaled[members]
            residuals = unit_rows(own - x @ dictionary.atoms[:, :width])
            residuals[codes.residual[members, group] < _MIN_RESIDUAL] = 0
            by_atom = x[:, self.starts[group] : self.starts[group + 1]].tocsc()
            users = np.split(by_atom.indices, by_atom.indptr[1:-1])
            self.groups[int(group)] = _Group(members, own, residuals, users)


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
        self, sights: list[Sight], target: str, targets: np.ndarray, rows: np.ndarray | None = None
    ) -> None:
        """targets has a unit vector for each of these rows, or else for every row."""
        of_sight = np.repeat(np.arange(len(sights)), [len(sight.vectors) for sight in sights])
        nearest, distances = neighbours(unit_rows(np.vstack([s.vectors for s in sights])), targets)
        matched = nearest[:, 0] if rows is None else rows[nearest[:, 0]]
        news = self._foreign(sights)[of_sight, self._sites[matched]]
        for place, sight in enumerate(sights):
            self.vectors[sight.view] += len(sight.vectors)
            own = news & (of_sight == place)
            self.best[sight.view, target].note(matched[own], distances[own])

    def against_users(self, sights: list[Sight], atoms: np.ndarray, coded: Coded) -> None:
        """Each vector is of one of these atoms, so it can only show a row that uses that atom."""
        for sight in sights:
            self.vectors[sight.view] += len(atoms)
        groups = np.searchsorted(coded.starts, atoms, "right") - 1
        for number in np.unique(groups):
            group, own = coded.groups[number], groups == number
            users = [group.users[atom] for atom in atoms[own] - coded.starts[number]]
            vectors = np.stack([unit_rows(sight.vectors[own]) for sight in sights], axis=1)
            for target, targets in (ROWS, group.rows), (RESIDUALS, group.residuals):
                self._shortlist(sights, vectors, users, target, targets, group.members)

    def along_axes(self, sights: list[Sight], atoms: np.ndarray, coded: Coded) -> None:
        """A row pulls on several atoms of a group, and their leading axes gather its parts."""
        groups = np.searchsorted(coded.starts, atoms, "right") - 1
        for number in np.unique(groups):
            group = coded.groups[number]
            axes = [
                Sight(AXES, _leading_axes(sight.vectors[groups == number]), sight.viewer)
                for sight in sights
                if sight.view == AVERAGES
            ]
            self.against_all(axes, RESIDUALS, group.residuals, group.members)

    def _foreign(self, sights: list[Sight]) -> np.ndarray:
        """(sights, sites): whether that site's rows would be news to the viewer."""
        foreign = np.ones((len(sights), self._sites[-1] + 1), bool)
        for own, sight in zip(foreign, sights, strict=True):
            own[[*sight.viewer]] = False
        return foreign

    def _shortlist(
        self,
        sights: list[Sight],
        vectors: np.ndarray,
        users: list[np.ndarray],
        target: str,
        targets: np.ndarray,
        members: np.ndarray,
    ) -> None:
        """Compare every vector with its atom's users, and each view's best with the whole group.

        vectors is (atoms, sights, features).
        """
        foreign = self._foreign(sights).T[self._sites[members]]
        cosines = np.empty(vectors.shape[:2], np.float32)

        def work(part: slice) -> None:
            for atom, using in enumerate(users[part], part.start):
                near = np.abs(targets.take(using, axis=0) @ vectors[atom].T) * foreign[using]
                cosines[atom] = near.max(axis=0, initial=0)

        map_blocks(work, len(users), 16)
        count = max(_SHORTLIST, _SHORTLIST_PAIRS // len(targets))
        for view in dict.fromkeys(sight.view for sight in sights):
            own = np.flatnonzero([sight.view == view for sight in sights])
            # One sight of each atom, or one row's many sights would fill the list.
            chosen = own[cosines[:, own].argmax(axis=1)]
            atoms = np.argsort(-cosines[np.arange(len(chosen)), chosen])[:count]
            nearest, distances = neighbours(vectors[atoms, chosen[atoms]], targets)
            news = foreign[nearest[:, 0], chosen[atoms]]
            self.best[view, target].note(members[nearest[news, 0]], distances[news])

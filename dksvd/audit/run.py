"""One audit: hold rows out, run the job, and search each sum as it is made."""

from collections.abc import Callable, Mapping

import numpy as np

from dksvd.aggregation.contribution import Kind
from dksvd.audit import views
from dksvd.audit.canaries import Canaries, canary_test
from dksvd.audit.membership import Membership, losses, threshold_test
from dksvd.audit.rows import AllRows, choose_held_out, without
from dksvd.audit.search import RESIDUALS, ROWS, Coded, Search
from dksvd.audit.verdict import Verdict, judge
from dksvd.audit.views import History, Recorder, Seen, Sight
from dksvd.base.records import Record
from dksvd.data.table import SiteTables
from dksvd.engine.job import Job
from dksvd.engine.progress import OnProgress, progress_of
from dksvd.engine.state import State
from dksvd.pipeline.model import Model, make_model
from dksvd.simulation.federation import LocalFederation

Federate = Callable[..., LocalFederation]
"""Takes the sites' tables, the job and an observer, as dksvd.simulation.sites.federate does."""

_ROW_SHAPED = Kind.ATOMS, Kind.CLASS_MEANS, Kind.REGRESSION, Kind.COVARIANCE


class Audit(Record):
    training_rows: int
    held_out_rows: int
    vectors: dict[str, int]  # searched in each view
    verdict: Verdict
    membership: tuple[Membership, ...]
    canaries: Canaries | None


def audit(
    sites: Mapping[str, SiteTables],
    job: Job,
    federate: Federate,
    on_progress: OnProgress | None = None,
) -> Audit:
    tables = [table for table, _ in sites.values()]
    held = choose_held_out(tables, job, AllRows(tables, _first_model(federate(sites, job))))
    watch = _Watch(sites, held, job, federate)
    while not watch.federation.first.finished:
        if on_progress:
            on_progress(progress_of(watch.federation.first))
        watch.step()
    watch.finish()

    def train(planted: Mapping[str, SiteTables], job: Job) -> Model:
        """A run of its own, so that wrong labels do not touch the other figures."""
        federation = federate(planted, job)
        federation.run(on_progress)
        return make_model(job, federation.first.state)

    return Audit(
        training_rows=int((~held).sum()),
        held_out_rows=int(held.sum()),
        vectors=watch.search.vectors,
        verdict=judge(watch.search.best, held),
        membership=_membership(watch.federation, watch.rows(), held),
        canaries=canary_test(sites, job, watch.rows().labels, train),
    )


def _first_model(federation: LocalFederation) -> Model:
    """Far enough to embed rows, which is how near copies are recognised."""
    while federation.first.state.classifier is None:
        federation.step()
    return make_model(federation.first.site.job, federation.first.state)


class _Watch:
    """Runs the job a step at a time, and works out what each sum's vectors could show."""

    def __init__(
        self, sites: Mapping[str, SiteTables], held: np.ndarray, job: Job, federate: Federate
    ) -> None:
        self._job, self._tables = job, [table for table, _ in sites.values()]
        self.search = Search(np.repeat(np.arange(len(sites)), [*map(len, self._tables)]))
        recorder = Recorder(self._see)
        self.federation = federate(without(sites, held), job, observer=recorder.observe)
        recorder.attach(self.federation)
        # The state that the present step started from, and how its sites code their rows.
        self._state, self._stage = self.federation.first.state, self.federation.first.stage
        self._rows: AllRows | None = None
        self._coded: Coded | None = None
        self._histories: dict[object, History] = {}
        self._usage = np.zeros(0)
        self._waiting: list[Seen] = []

    def step(self) -> None:
        first = self.federation.first
        self._stage, self._coded = first.stage, None
        self.federation.step()
        for seen in self._waiting:
            if seen.kind is Kind.ATOMS:
                self._search_block(seen, first.state)
        self._state = first.state
        for seen in self._waiting:
            if seen.kind is not Kind.ATOMS and self._state.classifier:
                self._search_once(seen, self._state.classifier.atoms)
        self._waiting.clear()

    def finish(self) -> None:
        assert self._state.classifier is not None
        atoms = Sight(views.MODEL, self._state.classifier.atoms)
        self.search.against_all([atoms], ROWS, self.rows().scaled)

    def rows(self) -> AllRows:
        assert self._state.classifier is not None
        if self._rows is None or self._rows.scaler is not self._state.classifier.scaler:
            self._rows = AllRows(self._tables, make_model(self._job, self._state))
        return self._rows

    def _see(self, seen: Seen) -> None:
        if seen.kind is Kind.USAGE:
            self._usage = seen.total
        elif seen.kind is Kind.ATOMS and self._job.schedule == "per-atom":
            # Too many sums in a step to keep. Each line is a power step, so it is near its atom.
            atoms = self._coding().atoms
            self._search_atoms(seen, np.abs(seen.total[:, : atoms.shape[1]] @ atoms.T).argmax(1))
        elif seen.kind in _ROW_SHAPED and len(seen.total):
            self._waiting.append(seen)  # the next state tells how to read it

    def _coding(self) -> Coded:
        if self._coded is None:
            thinning = self._stage.thinning(self._state)
            self._coded = Coded(self.rows(), self._job, self._state, thinning)
        return self._coded

    def _history(self, sort: object, lines: int, width: int) -> History:
        if (sort, lines, width) not in self._histories:
            self._histories[sort, lines, width] = History(lines, width)
        return self._histories[sort, lines, width]

    def _search_block(self, seen: Seen, after: State) -> None:
        """A line for each of the most used atoms, then one for each feature if the metric moved."""
        assert after.classifier is not None
        count, width = after.classifier.atoms.shape
        lines = len(seen.total) - width * (after.classifier.scaler is not self.rows().scaler)
        self._search_atoms(seen, np.sort(np.argsort(-self._usage[:count])[:lines]))
        if lines < len(seen.total):
            products = seen.changed(lambda vectors: vectors[lines:])
            self.search.against_all(products, RESIDUALS, self.rows().offsets())

    def _search_atoms(self, seen: Seen, atoms: np.ndarray) -> None:
        coded = self._coding()
        count, width = coded.atoms.shape
        sights = seen.changed(lambda vectors: vectors[: len(atoms), :width])
        # Stages that run one function, such as refining before and after calibration, share one.
        step = self._stage.step
        history = self._history(getattr(step, "func", step), count, width)
        sights += [*history.follow(atoms, sights), Sight(views.ATOMS, coded.atoms[atoms])]
        self.search.against_users(sights, atoms, coded)
        self.search.along_axes(sights, atoms, coded)

    def _search_once(self, seen: Seen, atoms: np.ndarray) -> None:
        """The sums that are not made at each iteration."""
        rows, (count, width) = self.rows(), atoms.shape
        if seen.kind is Kind.CLASS_MEANS:
            sights = seen.changed(lambda vectors: vectors[:, :width])
            history = self._history(seen.kind, len(seen.total), width)
            sights += history.follow(np.arange(len(seen.total)), sights)
            self.search.against_all(sights, ROWS, rows.scaled)
        elif seen.kind is Kind.REGRESSION:
            # A line of XᵀX is a sum of its atom's users' codes, which the atoms turn into rows.
            sights = seen.changed(lambda vectors: vectors[:, :count] @ atoms)
            self.search.against_all(sights, ROWS, rows.scaled)
        else:
            # A column of the scatter shows a row that is alone in having that feature.
            sights = seen.changed(lambda vectors: vectors[:width].T)
            self.search.against_all(sights, RESIDUALS, rows.offsets())


def _membership(
    federation: LocalFederation, rows: AllRows, held: np.ndarray
) -> tuple[Membership, ...]:
    state = federation.first.state
    assert state.classifier is not None
    classifier = state.classifier
    trained = [trainer.site.rows(state, "train") for trainer in federation.trainers.values()]
    members = losses(
        classifier,
        np.concatenate([part.scaled(classifier.scaler) for part in trained]),
        np.concatenate([part.labels for part in trained]),
    )
    control = held & (rows.labels >= 0)
    others = losses(classifier, rows.scaled[control], rows.labels[control])
    return tuple(threshold_test(loss, members[loss], others[loss]) for loss in members)

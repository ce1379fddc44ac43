"""One audit: hold rows out, run the job, and search each sum as it is made."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from dksvd.aggregation.layout import Block, Layout
from dksvd.audit.canaries import Canaries, canary_test
from dksvd.audit.membership import Membership, losses, threshold_test
from dksvd.audit.rows import AllRows, choose_held_out, without
from dksvd.audit.search import RESIDUALS, ROWS, Search
from dksvd.audit.verdict import Verdict, judge
from dksvd.audit.views import MODEL, PARAMETERS, History, Recorder, SeenSum, View
from dksvd.base.errors import DksvdError
from dksvd.base.records import Record
from dksvd.data.table import SiteTables
from dksvd.engine.progress import OnProgress
from dksvd.methods import Method
from dksvd.models.predictor import Ensemble
from dksvd.models.scaler import Moments
from dksvd.simulation.federation import LocalFederation
from dksvd.sparse.dictionary import unit_rows


class Audit(Record):
    training_rows: int
    held_out_rows: int
    vectors: dict[str, int]  # searched in each view
    verdict: Verdict
    membership: tuple[Membership, ...]
    canaries: Canaries | None


def audit(
    sites: Mapping[str, SiteTables], job: Method, on_progress: OnProgress | None = None
) -> Audit:
    if job.cross_validated:
        raise DksvdError("the audit follows one training: leave out --folds and --leave-site-out")
    # Near copies are recognised among scaled rows, so a first run goes as far as the scaling.
    set_up = LocalFederation(sites, job)
    while not set_up.first.state.get(Moments):
        set_up.step()
    held = choose_held_out([table for table, _ in sites.values()], job, set_up.first.state)

    watch = _Watch(sites, held, job)
    ensemble = watch.federation.run(on_progress).ensemble
    for member in ensemble.members:
        if prototypes := member.prototypes:
            rows = unit_rows(watch.rows.seen_by(member.extractor))
            watch.search.against_all([View(MODEL, prototypes.vectors)], ROWS, rows)
    return Audit(
        training_rows=int((~held).sum()),
        held_out_rows=int(held.sum()),
        vectors=watch.search.vectors,
        verdict=judge(watch.search.best, held),
        membership=_membership(watch.federation, ensemble, watch.rows, held),
        canaries=canary_test(sites, job, watch.rows.labels, on_progress),
    )


class _Watch:
    """Searches each sum of a run in the ways that its layouts describe."""

    def __init__(self, sites: Mapping[str, SiteTables], held: np.ndarray, job: Method) -> None:
        self._tables = [table for table, _ in sites.values()]
        self.search = Search(np.repeat(np.arange(len(sites)), [*map(len, self._tables)]))
        recorder = Recorder(self._see)
        self.federation = LocalFederation(without(sites, held), job, observer=recorder.observe)
        recorder.attach(self.federation)
        self._histories: dict[object, History] = {}
        self._blocks: tuple[int, list[Block]] = -1, []  # of the latest step

    @cached_property
    def rows(self) -> AllRows:
        """First needed after set-up, which fixes the encoding and the features."""
        return AllRows(self._tables, self.federation.job, self.federation.first.state)

    def _see(self, seen: SeenSum) -> None:
        for layout in seen.layouts:
            views, rows = seen.lines(layout), self.rows.seen_by(layout.extractor)
            count = len(views[0].vectors)
            lines = np.arange(count) if layout.updated is None else layout.updated
            if layout.parameters is not None:
                count = len(layout.parameters)
                views.append(View(PARAMETERS, layout.parameters[lines]))
            if layout.series:
                views += self._history(layout, count).follow(lines, views)
            if layout.blocks:
                if self._blocks[0] != (step := self.federation.first.state.step):
                    self._blocks = step, layout.blocks(rows, self.rows.labels)
                self.search.against_users(views, lines, self._blocks[1], unit_rows(rows))
            elif layout.centered:
                offsets = self.rows.offsets(layout.extractor)
                self.search.against_all(views, RESIDUALS, unit_rows(offsets))
            else:
                self.search.against_all(views, ROWS, unit_rows(rows))

    def _history(self, layout: Layout, lines: int) -> History:
        key = layout.series, lines, layout.extractor.width
        if key not in self._histories:
            self._histories[key] = History(*key[1:])
        return self._histories[key]


def _membership(
    federation: LocalFederation, ensemble: Ensemble, rows: AllRows, held: np.ndarray
) -> tuple[Membership, ...]:
    trained = [own.site.all_rows(own.state, "train") for own in federation.trainers.values()]
    features = np.concatenate([part.features() for part in trained])
    members = losses(ensemble, features, np.concatenate([part.labels for part in trained]))
    control = held & (rows.labels >= 0)
    others = losses(ensemble, rows.features[control], rows.labels[control])
    return tuple(threshold_test(loss, members[loss], others[loss]) for loss in members)

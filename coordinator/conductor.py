"""Sequencing the phases of a run across daemons, and starting a new attempt after each fault.

Every fault has the same cure. All sites join again, go back to the latest state that all of them
hold, link up over the edges that work, and go on with new masks.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import networkx as nx

from coordinator.calls import Absence, Calls, Interruption, to_all
from coordinator.journal import Journal
from dksvd.aggregation.plan import MixingPlan
from dksvd.base.errors import DksvdError
from dksvd.base.version import RELEASE
from dksvd.engine.offers import agree
from dksvd.engine.progress import OnProgress, Progress
from dksvd.models.cohort import Cohort
from dksvd.models.metrics import Evaluation
from dksvd.pipeline.model import Model
from dksvd.pipeline.run_record import RunRecord
from dksvd.pipeline.topology import build_graph, make_plan, require_connected
from dksvd.pki.folder import Folder
from dksvd.wire.channels import PROTOCOL
from dksvd.wire.offers import offer_from_wire
from dksvd.wire.v1 import site_pb2 as pb

CHECKPOINT_SECONDS = 2.0
_FRUITLESS_ATTEMPTS = 4
ROSTER_DIFFERS = "its roster.toml has other keys for the job's sites than the coordinator's"


@dataclass(frozen=True)
class Outcome:
    model: Model | None  # None if the coordinator asked for no copy
    run: RunRecord
    evaluation: Evaluation | None
    notes: tuple[str, ...]
    details: tuple[str, ...] = ()  # those of the notes that are in the method's terms
    cohort: Cohort | None = None


def join_command(journal: Journal, token: bytes = b"", model: bytes = b"") -> pb.Join:
    return pb.Join(
        protocol=PROTOCOL,
        release=RELEASE,
        run=journal.run,
        token=token,
        job_json=journal.job.model_dump_json(),
        sites=journal.sites,
        model_copy=journal.wants_model,
        model=model,
    )


class Conductor:
    def __init__(
        self,
        folder: Folder,
        journal: Journal,
        patience: float,
        on_progress: OnProgress,
        tell: Callable[[str], None],
        model: bytes = b"",
        one_machine: bool = False,
    ) -> None:
        """model is the file of one to evaluate, if that is the job."""
        self.folder, self.journal, self.patience = folder, journal, patience
        self._on_progress, self._tell, self._model = on_progress, tell, model
        self._graph, self._one_machine = build_graph(journal.record.sites, journal.job), one_machine
        make_plan(self._graph, journal.job)  # its faults should show before any site is called
        self._calls, self._token = Calls(folder, tell), secrets.token_bytes(16)
        self._cuts: set[tuple[str, str]] = set()
        self._safe_step = 0

    def run(self) -> Outcome:
        fruitless, since, furthest = 0, time.monotonic(), self.journal.step
        try:
            while True:
                try:
                    self._steps(self._start(self._join()))
                    return self._finish()
                except Interruption as interruption:
                    if self.journal.step > furthest:
                        fruitless, since, furthest = 0, time.monotonic(), self.journal.step
                    fruitless += 1
                    if (
                        fruitless >= _FRUITLESS_ATTEMPTS
                        and time.monotonic() > since + self.patience
                    ):
                        raise DksvdError(f"the run makes no progress: {interruption}") from None
                    self._tell(f"Recovering from: {interruption}")
                    recoveries = self.journal.record.recoveries + 1
                    self.journal = self.journal.recording(recoveries=recoveries)
        finally:
            self._calls.close()

    def _join(self) -> dict[str, pb.Joined]:
        while True:
            try:
                join = join_command(self.journal, self._token, self._model)
                return self._calls.join(join, self.patience)
            except Absence as absence:
                journal = self.journal
                if not (journal.job.allow_dropouts and {*journal.sites} - absence.sites):
                    raise
                self._tell(f"Going on without {', '.join(sorted(absence.sites))}.")
                gone = dict.fromkeys(absence.sites, journal.step)
                self.journal = journal.recording(dropped=journal.record.dropped | gone)

    def _plan(self) -> MixingPlan:
        job, graph = self.journal.job, self._graph.copy()
        graph.remove_nodes_from(self.journal.record.dropped)
        require_connected(graph)
        graph.remove_edges_from(self._cuts)
        if not nx.is_connected(graph):
            cut = ", ".join(f"{a}-{b}" for a, b in sorted(self._cuts))
            self._cuts.clear()  # some may have healed
            raise Interruption(f"the sites are disconnected, as these links are down: {cut}")
        # The user's weights were for the whole graph.
        whole = graph.number_of_edges() == self._graph.number_of_edges()
        return make_plan(graph, job if whole else job.replace(mixing_weights=()), self._one_machine)

    def _start(self, joined: Mapping[str, pb.Joined]) -> Progress:
        digest = self.folder.roster().digest(joined)
        for site, reply in joined.items():
            if reply.roster_digest != digest:
                raise DksvdError(f"{site}: {ROSTER_DIFFERS}; give all the same roster")
            if self.journal.step and not reply.states:
                raise DksvdError(f"{site} no longer has this run: start a new one")
        offers = {site: offer_from_wire(reply.offer) for site, reply in joined.items()}
        job, new = self.journal.job, not any(reply.states for reply in joined.values())
        if self.journal.record.dropped and not new:
            job = job.replace(ignore=())  # a column to be ignored may have left with its site
        columns, plan = agree(offers, job), self._plan()
        if new:
            # Start uses up an approval, so a full disk here must show before it.
            self.journal = self.journal.replace(columns=columns)
            self.journal.save(self.folder.path)
        # A site may have left after the first Start reached only some. All need the same columns.
        columns = self.journal.columns or columns
        self._safe_step = max(set.intersection(*({0, *j.checkpoints} for j in joined.values())))
        start = pb.Start(
            columns_json=columns.model_dump_json(),
            plan_json=plan.model_dump_json(),
            nonces={site: reply.nonce for site, reply in joined.items()},
            step=max(set.intersection(*({0, *reply.states} for reply in joined.values()))),
            skip_to=max(reply.skip_to for reply in joined.values()),
        )
        reports = self._calls.ask(to_all(joined, pb.Command(start=start)))
        cuts = {
            (min(site, peer), max(site, peer))
            for site, report in reports.items()
            for peer in report.advanced.unreachable
        }
        if cuts:
            self._cuts |= cuts
            raise Interruption(f"no link on {', '.join(f'{a}-{b}' for a, b in sorted(cuts))}")
        self.journal = self.journal.recording(edges=plan.edges, tree=plan.parents)
        self.journal.save(self.folder.path)
        return _progress(reports[plan.sites[0]].advanced)

    def _steps(self, progress: Progress) -> None:
        """One Advance a step. Sites answer it early, so the next one arrives while they work.

        A job that allows dropouts pays the round trip instead. Nothing of a step is then sent until
        every site has coded its rows, so a site that is lost meanwhile leaves the step unspoilt.
        """
        early = not self.journal.job.allow_dropouts
        step, since = progress.step, time.monotonic()
        saving, saved = 0, -CHECKPOINT_SECONDS  # the checkpoint last asked for, and when
        advance, shown = pb.Advance(step=step, phases=["coding"]), None
        while progress.stage:
            if progress != shown:
                self._on_progress(shown := progress)
            replies = self._calls.ask(to_all(self.journal.sites, pb.Command(advance=advance)))
            reports, now = [reply.advanced for reply in replies.values()], time.monotonic()
            progress = _progress(reports[0])
            self.journal, since = self.journal.adding(reports, now - since), now
            if self._safe_step < saving <= progress.step:
                self._safe_step = saving
                self.journal.save(self.folder.path)
            advance = pb.Advance(
                step=step,
                phases=["consensus", "update", "coding"],
                checkpoint=saving <= self._safe_step and now >= saved + CHECKPOINT_SECONDS,
                safe_step=self._safe_step,
                answer_early=early,
            )
            step += 1
            if advance.checkpoint:
                saving, saved = step, now

    def _finish(self) -> Outcome:
        journal, first = self.journal, self.journal.sites[0]
        record = journal.record.model_dump_json()
        commands = to_all(journal.sites, pb.Command(finish=pb.Finish(run_record_json=record)))
        finish = pb.Finish(run_record_json=record, send_model=journal.wants_model)
        reports = self._calls.ask(commands | {first: pb.Command(finish=finish)})
        finished, model = reports[first].finished, None
        if journal.wants_model:
            model = Model.from_bytes(self._calls.model_from(first), f"the model from {first}")
        evaluation = None
        if finished.evaluation_json:
            evaluation = Evaluation.model_validate_json(finished.evaluation_json)
        cohort = Cohort.model_validate_json(finished.cohort_json) if finished.cohort_json else None
        notes, details = tuple(finished.notes), tuple(finished.details)
        return Outcome(model, journal.record, evaluation, notes, details, cohort)


def _progress(report: pb.Advanced) -> Progress:
    return Progress(**{name: getattr(report, name) for name in Progress.model_fields})

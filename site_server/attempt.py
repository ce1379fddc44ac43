"""One attempt of a run at this site: the coordinator's commands, in order, until its call ends."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from dksvd.aggregation.aggregator import Aggregator
from dksvd.aggregation.masks import Masks
from dksvd.aggregation.mixing import Exchanges
from dksvd.aggregation.plan import MixingPlan
from dksvd.base.errors import Refusal
from dksvd.base.storage import disk_access
from dksvd.data.columns import Columns
from dksvd.engine.job import Job
from dksvd.engine.site import Site
from dksvd.engine.trainer import Trainer
from dksvd.models.cohort import Cohort
from dksvd.models.metrics import Evaluation
from dksvd.models.scaler import Moments
from dksvd.pipeline.model import Model, make_model
from dksvd.pipeline.run_record import PHASES, RunRecord
from dksvd.pipeline.stages import make_trainer
from dksvd.wire.channels import CHUNK_BYTES, neighbour_dialler
from dksvd.wire.offers import offer_to_wire
from dksvd.wire.v1 import site_pb2 as pb
from site_server.consent import Budget
from site_server.dataset import StillEncoding
from site_server.host import Admission, Host
from site_server.links import LinkFailure, Links
from site_server.logs import log
from site_server.run_store import RunStore


def joined(admission: Admission, nonce: bytes = b"") -> pb.Joined:
    store, sites = admission.store, admission.proposal.sites
    return pb.Joined(
        offer=offer_to_wire(admission.offer),
        nonce=nonce,
        roster_digest=admission.roster.digest(sites),
        states=store.states() if store else [],
        checkpoints=store.checkpoints() if store else [],
        skip_to=store.skip_to(sites) if store else 0,
    )


class Attempt:
    def __init__(self, host: Host, token: bytes, on_links: Callable[[], None]) -> None:
        self.host, self.token, self._on_links = host, token, on_links
        self.cancelled = threading.Event()
        self.links: Links | None = None
        self.trainer: Trainer | None = None
        self.model: Model | None = None
        self.finished = False
        self.run, self._phase, self._next_phase = "", "joining", PHASES[0]
        self._debited = 0.0
        self._costs = pb.Advanced()  # those that have not been reported yet

    def cancel(self) -> None:
        self.cancelled.set()
        self.close_links()

    def close_links(self) -> None:
        if self.links:
            self.links.close("the attempt has ended")

    def status(self) -> pb.SiteStatus:
        waiting = self.links.waiting_for if self.links else ()
        idle = () if self._phase else ("coordinator",)
        status = pb.SiteStatus(run=self.run, phase=self._phase, waiting_for=waiting or idle)
        if self.trainer:
            progress = self.trainer.progress
            status.stage, status.step = progress.stage, progress.step
        elif (store := self.host.store) and store.manifest.run == self.run:
            status.step = max(store.states())
        return status

    def serve(self, join: pb.Join, commands: Iterator[pb.Command]) -> Iterator[pb.Report]:
        try:
            admission = self.host.admit(join)
        except StillEncoding:
            yield pb.Report(still_encoding=True)
            admission = self.host.admit(join, self.cancelled)
        self.run, nonce = admission.run, secrets.token_bytes(16)
        self.host.audit.record("admitted", run=self.run)
        self._phase = ""
        yield pb.Report(joined=joined(admission, nonce))
        for command in commands:
            kind = command.WhichOneof("body")
            if self.cancelled.is_set():
                return
            if kind == "start" and not self.links:
                yield pb.Report(advanced=self._start(admission, nonce, command.start))
            elif kind == "advance" and self.trainer:
                yield from self._advance(admission, command.advance)
            elif kind == "finish" and self.trainer and self.trainer.finished:
                yield from self._finish(admission, command.finish)
            else:
                raise Refusal(f"the command '{kind}' is out of order")

    def _start(self, admission: Admission, nonce: bytes, start: pb.Start) -> pb.Advanced:
        host, name, proposal = self.host, self.host.folder.name, admission.proposal
        plan = MixingPlan.model_validate_json(start.plan_json)
        if plan.sites != proposal.sites or start.nonces.get(name) != nonce:
            raise Refusal("the plan is not for the sites and the attempt that it joined")
        # Sites that were told different things get different masks, which then fail to cancel.
        told = self.run.encode() + proposal.model_dump_json().encode()
        attempt = hashlib.sha256(told + start.SerializeToString(deterministic=True)).digest()
        members = admission.roster.members
        keys = {site: bytes.fromhex(members[site].mask_key) for site in plan.sites}
        masks = Masks(name, host.mask_key, keys, attempt)

        self._phase = "linking"
        self.links = Links(
            name,
            plan.neighbours(name),
            self.run,
            attempt,
            masks,
            neighbour_dialler(host.folder, admission.roster),
        )
        self._on_links()
        if self.cancelled.is_set():
            raise LinkFailure("the attempt has ended")
        if unreachable := self.links.connect():
            return pb.Advanced(unreachable=unreachable)

        columns = Columns.model_validate_json(start.columns_json)
        store = admission.store or host.begin_run(admission, columns)
        job, secret = proposal.job, bytes.fromhex(store.manifest.secret)
        record = partial(self._before_release, store, plan)
        aggregator = Aggregator(
            name, plan, job.safeguards, secret, masks if job.protected else None, record
        )
        tables = admission.tables(store.manifest)
        shares = admission.policy.share_figures
        site = Site(job, *tables, len(plan.sites), name, self.tell_owner, plan.sites, shares)
        trainer = make_trainer(job, site, aggregator, store.restore(start.step), admission.model)
        while trainer.state.step < start.skip_to and not trainer.finished:
            trainer.skip()
        store.remember(trainer.state)
        host.audit.record("started", run=self.run, step=trainer.state.step, to=[*self.links.peers])
        self.trainer, self._phase = trainer, ""
        return pb.Advanced(**trainer.progress.model_dump())

    def _before_release(self, store: RunStore, plan: MixingPlan, place: str, key: bytes) -> None:
        """The budget is debited first: a crash in between costs budget, never privacy."""
        assert self.trainer
        self._debit(self.trainer.site.job, self.trainer.spent)
        store.record_release(plan.sites, place, key)

    def _debit(self, job: Job, share: float) -> None:
        if job.epsilon and share > self._debited:
            Budget.load(self.host.folder.path).debit(self.host.folder.path, self.run, job, share)
            self._debited = share

    def _advance(self, admission: Admission, advance: pb.Advance) -> Iterator[pb.Report]:
        assert self.trainer
        if advance.step != self.trainer.state.step:
            raise Refusal(f"it is at step {self.trainer.state.step}, not {advance.step}")
        if advance.answer_early:
            yield self._report()
        self._run_phases(admission, advance)
        if not advance.answer_early:
            yield self._report()

    def _report(self) -> pb.Report:
        assert self.trainer
        advanced, self._costs = self._costs, pb.Advanced()
        advanced.MergeFrom(pb.Advanced(**self.trainer.progress.model_dump()))
        return pb.Report(advanced=advanced)

    def _run_phases(self, admission: Admission, advance: pb.Advance) -> None:
        trainer, links, store = self.trainer, self.links, self.host.store
        assert trainer and links and store
        costs, rounds = self._costs, trainer.aggregator.rounds
        for phase in advance.phases:
            if trainer.finished:
                break
            if phase != self._next_phase:
                raise Refusal("the phases are out of order")
            self._phase, self._next_phase = phase, PHASES[(PHASES.index(phase) + 1) % len(PHASES)]
            began, before = time.perf_counter(), links.sent.copy()
            if phase == "coding":
                self._require_room(admission, trainer)
                trainer.code()
            elif phase == "consensus":
                self._exchange(trainer.consensus())
            else:
                self.host.metrics.add("steps", trainer.stage.name)
                self._exchange(trainer.update())
                store.remember(trainer.state)
                if advance.checkpoint:
                    store.checkpoint(trainer.state, advance.safe_step)
            seconds, sent = time.perf_counter() - began, links.sent - before
            costs.phase_seconds[phase] += seconds
            costs.phase_bytes[phase] += sent.total()
            self.host.metrics.add("phase_seconds", phase, seconds)
            for peer, count in sent.items():
                self.host.metrics.add("sent_bytes", peer, count)
        costs.rounds += trainer.aggregator.rounds - rounds
        self._phase = ""

    def _require_room(self, admission: Admission, trainer: Trainer) -> None:
        job, state = admission.proposal.job, trainer.state
        features = len(moments.mean) if (moments := state.get(Moments)) else state.encoding.width
        demand = job.demand(features, max(1, len(state.encoding.classes)), state)
        planned = sum(stage.repeats for stage in trainer.stages if stage.repeats > 1)
        admission.policy.admit_demand(job, replace(demand, iterations=planned))

    def _exchange(self, exchanges: Exchanges[None]) -> None:
        assert self.links and self.trainer
        try:
            exchange = next(exchanges)
            while True:
                exchange = exchanges.send(self.links.exchange(exchange, self.trainer.state.step))
        except StopIteration:
            pass

    def _finish(self, admission: Admission, finish: pb.Finish) -> Iterator[pb.Report]:
        assert self.trainer
        job, state = admission.proposal.job, self.trainer.state
        self._debit(job, 1)  # the result states the whole ε
        model = None
        if job.LEARNS:
            model = make_model(job, state, RunRecord.model_validate_json(finish.run_record_json))
        content = self._keep(model, admission, finish.send_model) if model else b""
        self.host.audit.record("finished", run=self.run, model_bytes_to_coordinator=len(content))
        for start in range(0, len(content), CHUNK_BYTES):
            yield pb.Report(model_chunk=content[start : start + CHUNK_BYTES])
        self.model, self.finished = model, True
        evaluation, cohort = (
            found.model_dump_json() if (found := state.get(kind)) else ""
            for kind in (Evaluation, Cohort)
        )
        yield pb.Report(
            finished=pb.Finished(
                evaluation_json=evaluation,
                cohort_json=cohort,
                notes=state.notes,
                details=state.details,
            )
        )

    def _keep(self, model: Model, admission: Admission, send: bool) -> bytes:
        """Save the model here, and return the coordinator's copy if it is to have one."""
        host = self.host
        own = model.with_missing_codes(host.dataset.missing, admission.data.table)
        (host.folder.path / "models").mkdir(exist_ok=True)
        own.save(host.folder.path / "models" / f"{self.run}.dksvd")
        own.save(host.folder.path / "model.dksvd")
        if send and not admission.proposal.model_copy_wanted:
            raise Refusal("the sites did not agree to give the coordinator a copy of the model")
        return model.to_bytes() if send else b""

    def tell_owner(self, notice: str) -> None:
        path = self.host.folder.path / "run" / "notices.txt"
        with disk_access(path):
            log.warning("notice", extra={"fields": {"run": self.run, "text": notice}})
            if not path.exists() or notice not in path.read_text("utf-8"):
                with path.open("a", encoding="utf-8") as file:
                    file.write(notice + "\n")

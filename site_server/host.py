"""What a daemon holds from start to stop: its folder, its rows, and its verdicts on jobs."""

import hashlib
import json
import re
import secrets
import threading
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from dksvd.aggregation.accounting import noise_multiplier
from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.version import RELEASE
from dksvd.data.columns import Columns, numbered_columns
from dksvd.data.schema import Schema
from dksvd.data.table import Table
from dksvd.engine.offers import Offer, label_column, make_offer
from dksvd.methods import make_job
from dksvd.pki.folder import MASK_KEY, Folder, read_key
from dksvd.pki.roster import COORDINATOR, Roster
from dksvd.wire.channels import PROTOCOL
from dksvd.wire.v1 import site_pb2 as pb
from site_server.consent import Approvals, Budget, Proposal
from site_server.logs import AuditLog, Metrics
from site_server.policy import POLICY, Policy
from site_server.run_store import RunManifest, RunStore


@dataclass(frozen=True)
class Admission:
    """A job that this site will take part in."""

    run: str
    proposal: Proposal
    policy: Policy
    roster: Roster
    table: Table  # only the columns on offer
    test_table: Table | None
    offer: Offer
    store: RunStore | None  # if the run has started here before


@dataclass
class Host:
    folder: Folder
    table: Table
    test_table: Table | None = None
    missing: tuple[str, ...] = ()  # the owner's codes, for the site's own model file
    compare_alone: bool = True
    metrics: Metrics = field(default_factory=lambda: Metrics(None))

    def __post_init__(self) -> None:
        self.mask_key = read_key(self.folder.path / MASK_KEY)
        self.audit = AuditLog(self.folder.path)
        self.store: RunStore | None = None
        self._store_lock = threading.Lock()  # a Check may come while a run begins

    def policy(self) -> Policy:
        return Policy.load(self.folder.path)

    @cached_property
    def data_hash(self) -> str:
        total = hashlib.sha256()
        for table in filter(None, [self.table, self.test_table]):
            total.update(repr((table.number_names, table.numbers.shape)).encode())
            for start in range(0, len(table), 4096):
                total.update(np.ascontiguousarray(table.numbers[start : start + 4096]).data)
            for name, texts in table.texts.items():
                total.update(repr((name, texts.values)).encode() + texts.codes.tobytes())
        return total.hexdigest()

    def admit(self, join: pb.Join) -> Admission:
        """Raises a Refusal, or says what the site would bring. Nothing is spent yet."""
        proposal = _read_proposal(join)
        self.audit.record("asked", by=COORDINATOR, run=join.run, **proposal.model_dump(mode="json"))
        job, sites = proposal.job, proposal.sites
        try:
            policy, roster = self.policy(), self.folder.roster()
        except DksvdError as error:
            raise Refusal(f"its {POLICY} or roster has a fault, which its log names") from error
        self._require_members(roster, sites)
        policy.admit(job, len(sites), len(self.table), proposal.model_copy_wanted)
        if job.epsilon:
            noise_multiplier(job.epsilon, job.delta)  # it refuses if the accountant is missing
        if store := self._store_of(join.run):
            self._require_unchanged(store, proposal)
        else:
            self._require_consent(proposal, policy)

        # Only a job that has come this far learns anything of the columns.
        table = policy.offered(self.table)
        test_table = None if self.test_table is None else policy.offered(self.test_table)
        schema, test_schema = Schema(table), None if test_table is None else Schema(test_table)
        policy.admit_columns(job, schema, label_column(schema, job))
        offer = make_offer(schema, job, test_schema).replace(numbered=numbered_columns(self.table))
        policy.admit_demand(job, job.demand(len(offer.columns), max(2, len(job.classes))))
        return Admission(join.run, proposal, policy, roster, table, test_table, offer, store)

    def _store_of(self, run: str) -> RunStore | None:
        with self._store_lock:
            self.store = self.store or RunStore.open(self.folder.path)
            return self.store if self.store and self.store.manifest.run == run else None

    def _require_consent(self, proposal: Proposal, policy: Policy) -> None:
        budget, approvals = Budget.load(self.folder.path), Approvals(self.folder.path)
        budget.require(proposal.job, policy)
        if policy.approve_jobs:
            approvals.require(proposal)
        elif not proposal.job.epsilon:
            # Each run has new noise, so the average of many runs would have little.
            most = policy.most_unapproved_jobs
            if budget.jobs.get(self.data_hash, 0) >= most:
                approvals.require(proposal, f"after {most} jobs without --epsilon on this data, ")

    def begin_run(self, admission: Admission, columns: Columns) -> RunStore:
        """Begin a new run. It is counted first: a crash in between costs a job, never privacy."""
        path, proposal = self.folder.path, admission.proposal
        admission.offer.require_covers(columns)
        if not proposal.job.epsilon:
            Budget.load(path).count_job(path, self.data_hash)
        Approvals(path).use(proposal)
        manifest = RunManifest(
            release=RELEASE,
            run=admission.run,
            proposal=proposal,
            columns=columns,
            data=self.data_hash,
            secret=secrets.token_hex(32),
        )
        with self._store_lock:
            self.store = None  # if the new store cannot be made, the old one is gone all the same
            store = self.store = RunStore.create(path, manifest)
        return store

    def _require_members(self, roster: Roster, sites: tuple[str, ...]) -> None:
        members, name = roster.members, self.folder.name
        if strangers := [site for site in sites if site not in members]:
            raise Refusal(
                f"{strangers[0]!r} is not in its roster.toml, which its owner must update"
            )
        if name not in sites or len(set(sites)) != len(sites):
            raise Refusal("the job must list each site once, and this one too")
        if members[name].mask_key != self.mask_key.public_key().public_bytes_raw().hex():
            raise Refusal(f"its {MASK_KEY} is not the one in its roster.toml")

    def _require_unchanged(self, store: RunStore, proposal: Proposal) -> None:
        first, release = store.manifest.proposal, store.manifest.release
        if release != RELEASE:
            raise Refusal(f"release {release} began this run, and only that one can finish it")
        fewer = first.job.allow_dropouts and set(proposal.sites) <= set(first.sites)
        if proposal != (first.replace(sites=proposal.sites) if fewer else first):
            raise Refusal("the run began with another job or other sites: start a new run")
        if store.manifest.data != self.data_hash:
            raise Refusal("its data has changed since the run began: restore it, or start anew")


def _read_proposal(join: pb.Join) -> Proposal:
    if (join.protocol, join.release) != (PROTOCOL, RELEASE):
        raise Refusal(
            f"it runs release {RELEASE} and speaks protocol {PROTOCOL}, but the coordinator has "
            f"{join.release[:32] or 'an earlier release'} and protocol {join.protocol}: "
            "install the same release on both"
        )
    if not re.fullmatch(r"[0-9A-Za-z-]{1,64}", join.run):
        raise Refusal("the run's name must be letters, digits and hyphens")
    try:
        job = make_job(**json.loads(join.job_json))
    except (ValueError, TypeError) as error:
        raise Refusal(f"it does not understand the job ({error})") from None
    return Proposal(job=job, sites=tuple(join.sites), model_copy_wanted=join.model_copy)

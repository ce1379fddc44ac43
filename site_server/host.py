"""What a daemon holds from start to stop: its folder, its rows, and its verdicts on jobs."""

import json
import re
import secrets
import threading
from dataclasses import dataclass, field

from dksvd.aggregation.accounting import noise_multiplier
from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.version import RELEASE
from dksvd.data.columns import Columns, missing_codes, numbered_columns
from dksvd.data.sampling import strided, thinned, thinning_for
from dksvd.data.schema import Schema
from dksvd.data.table import SiteTables
from dksvd.engine.offers import Offer, label_column, make_offer
from dksvd.methods import Method
from dksvd.pipeline.model import Model
from dksvd.pipeline.studies import make_any_job
from dksvd.pipeline.validation import model_demand, received_model
from dksvd.pki.folder import MASK_KEY, Folder, read_key
from dksvd.pki.roster import COORDINATOR, Roster
from dksvd.wire.channels import PROTOCOL
from dksvd.wire.v1 import site_pb2 as pb
from site_server.consent import Approvals, Budget, Proposal
from site_server.dataset import Dataset, Snapshot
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
    data: Snapshot
    offer: Offer
    store: RunStore | None  # if the run has started here before
    model: Model | None  # the one to evaluate, if that is the job

    def tables(self, manifest: RunManifest) -> SiteTables:
        """The rows and columns that the run uses."""
        one_in, seed = manifest.columns.thinning, int(manifest.secret, 16)
        table, test = self.data.table, self.data.test_table
        return (
            self.policy.offered(thinned(table, one_in, seed)),
            None if test is None else self.policy.offered(thinned(test, one_in, seed + 1)),
        )


@dataclass
class Host:
    folder: Folder
    dataset: Dataset
    compare_alone: bool = True
    metrics: Metrics = field(default_factory=lambda: Metrics(None))

    def __post_init__(self) -> None:
        self.mask_key = read_key(self.folder.path / MASK_KEY)
        self.audit = AuditLog(self.folder.path)
        self.store: RunStore | None = None
        self._run_data: Snapshot | None = None  # what that run began with, while it may go on
        self._store_lock = threading.Lock()  # a Check may come while a run begins

    def policy(self) -> Policy:
        return Policy.load(self.folder.path)

    def admit(self, join: pb.Join, cancelled: threading.Event | None = None) -> Admission:
        """Raises a Refusal, or says what the site would bring. Nothing is spent yet.

        With an event, it waits for any encoding until that is set.
        """
        proposal = _read_proposal(join)
        self.audit.record("asked", by=COORDINATOR, run=join.run, **proposal.model_dump(mode="json"))
        job, sites = proposal.job, proposal.sites
        try:
            policy, roster = self.policy(), self.folder.roster()
        except DksvdError as error:
            raise Refusal(f"its {POLICY} or roster has a fault, which its log names") from error
        self._require_members(roster, sites)
        store = self._store_of(join.run)
        data = (store and self._run_data) or self.dataset.current(cancelled)
        policy.admit(job, len(sites), len(data.table), proposal.model_copy_wanted)
        if job.epsilon:
            noise_multiplier(job.epsilon, job.delta)  # it refuses if the accountant is missing
        if store:
            self._require_unchanged(store, proposal, data)
        else:
            self._require_consent(proposal, policy, data)

        # Only a job that has come this far learns anything of the columns.
        offer = self._offer(job, policy, data)
        width = len(offer.columns) + (offer.encoder.width if offer.encoder else 0)
        policy.admit_demand(job, job.demand(width, max(2, len(job.classes))))
        if model := received_model(job, join.model):
            policy.admit_demand(job, model_demand(model))
        return Admission(join.run, proposal, policy, roster, data, offer, store, model)

    def _offer(self, job: Method, policy: Policy, data: Snapshot) -> Offer:
        schema, test = Schema(policy.offered(strided(data.table))), data.test_table
        policy.admit_columns(job, schema, label_column(schema, job))
        test_schema = None if test is None else Schema(policy.offered(strided(test)))
        offer = make_offer(schema, job, test_schema)
        codes = missing_codes(self.dataset.missing, data.table)
        return offer.replace(
            numbered=numbered_columns(data.table),
            thinning=thinning_for(len(data.table)),
            missing={n: own for n, own in codes.items() if n in ("", offer.label, *offer.columns)},
        )

    def _store_of(self, run: str) -> RunStore | None:
        with self._store_lock:
            self.store = self.store or RunStore.open(self.folder.path)
            return self.store if self.store and self.store.manifest.run == run else None

    def _require_consent(self, proposal: Proposal, policy: Policy, data: Snapshot) -> None:
        budget, approvals = Budget.load(self.folder.path), Approvals(self.folder.path)
        budget.require(proposal.job, policy)
        if policy.approve_jobs:
            approvals.require(proposal)
        elif not proposal.job.epsilon:
            # Each run has new noise, so the average of many runs would have little.
            most = policy.most_unapproved_jobs
            if budget.jobs.get(data.digest, 0) >= most:
                approvals.require(proposal, f"after {most} jobs without --epsilon on this data, ")

    def begin_run(self, admission: Admission, columns: Columns) -> RunStore:
        """Begin a new run. It is counted first: a crash in between costs a job, never privacy."""
        path, proposal = self.folder.path, admission.proposal
        admission.offer.require_covers(columns)
        if not proposal.job.epsilon:
            Budget.load(path).count_job(path, admission.data.digest)
        Approvals(path).use(proposal)
        manifest = RunManifest(
            release=RELEASE,
            run=admission.run,
            proposal=proposal,
            columns=columns,
            data=admission.data.digest,
            secret=secrets.token_hex(32),
        )
        with self._store_lock:
            self.store = None  # if the new store cannot be made, the old one is gone all the same
            store = self.store = RunStore.create(path, manifest)
            self._run_data = admission.data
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

    def _require_unchanged(self, store: RunStore, proposal: Proposal, data: Snapshot) -> None:
        first, release = store.manifest.proposal, store.manifest.release
        if release != RELEASE:
            raise Refusal(f"release {release} began this run, and only that one can finish it")
        fewer = first.job.allow_dropouts and set(proposal.sites) <= set(first.sites)
        if proposal != (first.replace(sites=proposal.sites) if fewer else first):
            raise Refusal("the run began with another job or other sites: start a new run")
        if store.manifest.data != data.digest:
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
        job = make_any_job(**json.loads(join.job_json))
    except (ValueError, TypeError) as error:
        raise Refusal(f"it does not understand the job ({error})") from None
    return Proposal(job=job, sites=tuple(join.sites), model_copy_wanted=join.model_copy)

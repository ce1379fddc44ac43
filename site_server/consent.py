"""What a run uses up when it starts: the owner's approval, and part of the privacy budget."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from dksvd.aggregation.accounting import epsilon_spent
from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.records import Record
from dksvd.base.storage import read_bytes, write_atomically
from dksvd.engine.job import Job
from dksvd.pipeline.studies import AnyJob
from site_server.policy import Policy

_MAX_PENDING = 20


class Proposal(Record):
    """All that an owner agrees to."""

    job: AnyJob
    sites: tuple[str, ...]
    model_copy_wanted: bool

    @property
    def code(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:20]


class Approvals:
    """A file for each job, named by its code: CODE.pending, and then CODE.approved."""

    def __init__(self, site_folder: Path) -> None:
        self._folder = site_folder / "approvals"

    def require(self, proposal: Proposal, reason: str = "") -> None:
        if self._approved(proposal):
            return
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._folder / f"{proposal.code}.pending", proposal.model_dump_json())
        for old in self._files("pending")[:-_MAX_PENDING]:
            old.unlink()
        raise Refusal(
            f"{reason}its owner must approve the job with `dksvd approve FOLDER {proposal.code}`; "
            "then start it again"
        )

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self._folder.glob(f"*.{suffix}"), key=lambda path: path.stat().st_mtime)

    def _read(self, suffix: str) -> dict[str, Proposal]:
        try:
            return {
                p.stem: Proposal.model_validate_json(p.read_bytes()) for p in self._files(suffix)
            }
        except ValidationError:
            raise DksvdError(f"a .{suffix} file in {self._folder} is damaged: delete it") from None

    def _approved(self, proposal: Proposal) -> list[str]:
        """Found by content, since a job's code may differ from one release to the next."""
        return [code for code, approved in self._read("approved").items() if approved == proposal]

    def pending(self) -> dict[str, Proposal]:
        return self._read("pending")

    def approve(self, code: str) -> None:
        if code not in self.pending():
            raise DksvdError(f"no job {code!r} is waiting for approval")
        (self._folder / f"{code}.pending").replace(self._folder / f"{code}.approved")

    def use(self, proposal: Proposal) -> None:
        for code in self._approved(proposal)[:1]:
            (self._folder / f"{code}.approved").unlink()


class Debit(Record):
    run: str
    time: datetime
    epsilon: float
    delta: float


class Budget(Record):
    """budget.json: what the site's runs have spent. The ε and δ of the debits add up."""

    version: Literal[1, 2] = 2  # version 2 adds jobs
    debits: tuple[Debit, ...] = ()
    jobs: dict[str, int] = {}  # the runs without --epsilon, by a hash of the data

    @staticmethod
    def load(site_folder: Path) -> "Budget":
        path = site_folder / "budget.json"
        try:
            return Budget.model_validate_json(read_bytes(path))
        except FileNotFoundError:
            return Budget()
        except ValidationError as error:
            raise Refusal("its budget.json is damaged, and its owner must restore it") from error

    def require(self, job: Job, policy: Policy) -> None:
        if policy.budget_epsilon is None:
            return
        epsilon = policy.budget_epsilon - sum(debit.epsilon for debit in self.debits)
        delta = policy.budget_delta - sum(debit.delta for debit in self.debits)
        if (job.epsilon or 0) > epsilon + 1e-9 or job.delta > delta + 1e-15:
            raise Refusal(
                f"its privacy budget has ε = {max(0, epsilon):.4g} and δ = {max(0, delta):.3g} left"
            )

    def debit(self, site_folder: Path, run: str, job: Job, share: float) -> None:
        """Raise a run's debit to this share of its budget. A run that fails pays no more."""
        assert job.epsilon
        epsilon = epsilon_spent(job.epsilon, job.delta, share)
        if all(debit.epsilon < epsilon for debit in self.debits if debit.run == run):
            debit = Debit(run=run, time=datetime.now(UTC), epsilon=epsilon, delta=job.delta)
            others = [debit for debit in self.debits if debit.run != run]
            self.replace(debits=(*others, debit))._save(site_folder)

    def count_job(self, site_folder: Path, data: str) -> None:
        self.replace(jobs=self.jobs | {data: self.jobs.get(data, 0) + 1})._save(site_folder)

    def _save(self, site_folder: Path) -> None:
        write_atomically(
            site_folder / "budget.json", self.replace(version=2).model_dump_json(indent=1)
        )

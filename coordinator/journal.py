"""run.json: all that the coordinator needs to resume. The models' states are at the sites."""

import secrets
from collections import Counter
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError

from dksvd.errors import DksvdError
from dksvd.job import Job
from dksvd.records import Record, explain
from dksvd.run_record import RunRecord
from dksvd.storage import write_atomically
from dksvd.wire.v1 import site_pb2 as pb

_FILE = "run.json"


class Journal(Record):
    version: Literal[1] = 1
    run: str
    job: Job
    wants_model: bool
    step: int = 0  # the furthest reached
    record: RunRecord

    @staticmethod
    def begin(job: Job, sites: Collection[str], wants_model: bool) -> "Journal":
        run = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
        return Journal(
            run=run, job=job, wants_model=wants_model, record=RunRecord(sites=tuple(sites))
        )

    @staticmethod
    def load(folder: Path) -> "Journal":
        if not (folder / _FILE).exists():
            raise DksvdError(f"{folder} has no unfinished run to resume")
        try:
            return Journal.model_validate_json((folder / _FILE).read_bytes())
        except ValidationError as error:
            raise DksvdError(f"{folder / _FILE} is damaged: {explain(error)}") from None

    def save(self, folder: Path) -> None:
        write_atomically(folder / _FILE, self.model_dump_json())

    @staticmethod
    def remove(folder: Path) -> None:
        (folder / _FILE).unlink(missing_ok=True)

    @property
    def sites(self) -> tuple[str, ...]:
        """Those still taking part."""
        return tuple(site for site in self.record.sites if site not in self.record.dropped)

    def recording(self, **changes: object) -> Self:
        return self.but(record=self.record.but(**changes))

    def adding(self, reports: list[pb.Advanced], elapsed: float) -> Self:
        """Bytes add up over the sites; a phase's time is its mean over them."""
        seconds, sent = dict(self.record.phase_seconds), Counter(self.record.phase_bytes)
        for report in reports:
            sent.update(dict(report.phase_bytes))
            for phase, taken in report.phase_seconds.items():
                seconds[phase] = seconds.get(phase, 0) + taken / len(reports)
        return self.but(step=max(self.step, reports[0].step)).recording(
            train_seconds=self.record.train_seconds + elapsed,
            rounds=self.record.rounds + reports[0].rounds,
            phase_seconds=seconds,
            phase_bytes=dict(sent),
        )

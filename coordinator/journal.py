"""run.json: all that the coordinator needs to resume. The models' states are at the sites."""

import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from dksvd.base.errors import DksvdError
from dksvd.base.records import Record, explain
from dksvd.base.storage import write_atomically
from dksvd.base.version import RELEASE
from dksvd.data.columns import Columns
from dksvd.methods import Method
from dksvd.pipeline.run_record import RunRecord
from dksvd.pipeline.studies import AnyJob
from dksvd.wire.v1 import site_pb2 as pb

_FILE = "run.json"
MAX_FRUITLESS_STEPS = 2  # a run that ends so early failed on its job or its data


class _Origin(BaseModel):
    """What any release can read of another's run.json."""

    version: int
    release: str = Field("0.1.0", pattern=r"^[\w.+-]{1,64}$")  # version 1 did not record it


Content = TypeVar("Content", bound=BaseModel)


def _read(path: Path, kind: type[Content]) -> Content:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise DksvdError(f"{path} is damaged: {explain(error)}") from None


class Journal(Record):
    version: Literal[2] = 2
    release: str = RELEASE
    run: str
    job: AnyJob
    wants_model: bool
    columns: Columns | None = None  # as agreed for the first Start
    step: int = 0  # the furthest reached
    record: RunRecord

    @staticmethod
    def begin(job: Method, sites: Collection[str], wants_model: bool) -> "Journal":
        run = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
        return Journal(
            run=run, job=job, wants_model=wants_model, record=RunRecord(sites=tuple(sites))
        )

    @staticmethod
    def load(folder: Path) -> "Journal":
        if not (path := folder / _FILE).exists():
            raise DksvdError(f"{folder} has no unfinished run to resume")
        if (release := _read(path, _Origin).release) != RELEASE:
            raise DksvdError(
                f"{path} is a run of release {release}, and this is {RELEASE}: finish it with "
                f"cloud-dksvd {release} here and at every site, or start a new run"
            )
        journal = _read(path, Journal)
        if not journal.job.LEARNS:
            raise DksvdError(f"{folder} has no unfinished training to resume")
        return journal

    @staticmethod
    def unfinished(folder: Path) -> "Journal | None":
        """The training that --resume would go on with."""
        try:
            return Journal.load(folder)
        except DksvdError:
            return None

    @staticmethod
    def require_no_training(folder: Path) -> None:
        """A site keeps only its latest run, so any other job would end an unfinished one."""
        if (earlier := Journal.unfinished(folder)) and earlier.step > MAX_FRUITLESS_STEPS:
            raise DksvdError(
                "this job would end an unfinished training: finish that with `dksvd train "
                f"--resume`, or give it up by deleting {folder / _FILE}"
            )

    @staticmethod
    def set_aside_other_release(folder: Path, tell: Callable[[str], None]) -> None:
        """Rename a run that only another release can finish, before a new run takes its name."""
        try:
            release = _read(folder / _FILE, _Origin).release
        except (FileNotFoundError, DksvdError):
            return
        if release != RELEASE:
            names = (f"run-{release}{f'-{n}' if n > 1 else ''}.json" for n in itertools.count(1))
            aside = next(folder / name for name in names if not (folder / name).exists())
            (folder / _FILE).rename(aside)
            tell(f"The unfinished run of release {release} is now in {aside}.")

    def is_saved(self, folder: Path) -> bool:
        """Whether the folder's run.json is this run's."""
        try:
            return _read(folder / _FILE, Journal).run == self.run
        except (OSError, DksvdError):
            return False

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
        return self.replace(record=self.record.replace(**changes))

    def adding(self, reports: list[pb.Advanced], elapsed: float) -> Self:
        """Bytes add up over the sites; a phase's time is its mean over them."""
        seconds, sent = dict(self.record.phase_seconds), Counter(self.record.phase_bytes)
        for report in reports:
            sent.update(dict(report.phase_bytes))
            for phase, taken in report.phase_seconds.items():
                seconds[phase] = seconds.get(phase, 0) + taken / len(reports)
        return self.replace(step=max(self.step, reports[0].step)).recording(
            train_seconds=self.record.train_seconds + elapsed,
            rounds=self.record.rounds + reports[0].rounds,
            phase_seconds=seconds,
            phase_bytes=dict(sent),
        )

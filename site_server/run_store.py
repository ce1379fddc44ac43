"""The run/ folder: what lets a site go on with its latest run after a crash."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.storage import (
    Migration,
    Stored,
    disk_access,
    read_bytes,
    sync_folder,
    write_atomically,
)
from dksvd.base.version import RELEASE
from dksvd.data.columns import Columns
from dksvd.engine.state import State
from dksvd.pipeline.stages import first_state
from site_server.consent import Proposal

_MANIFEST = "enlistment"  # every release looks for it under this name


class RunManifest(Stored):
    FORMAT: ClassVar[str] = "cloud-dksvd site run"
    VERSION: ClassVar[int] = 2
    MIGRATIONS: ClassVar[dict[int, Migration]] = {
        1: lambda fields, _: fields | {"release": "0.1.0"}
    }

    release: str
    run: str
    proposal: Proposal
    columns: Columns
    data: str  # a hash of the rows
    secret: str = Field(repr=False)  # the source of this run's noise


class Checkpoint(Stored):
    """It has no migrations, because only the release that began a run can finish it."""

    FORMAT: ClassVar[str] = "cloud-dksvd checkpoint"
    VERSION: ClassVar[int] = 2

    state: State


class RunStore:
    def __init__(self, site_folder: Path, manifest: RunManifest) -> None:
        self.folder, self.manifest = site_folder / "run", manifest
        self.job = manifest.proposal.job
        # A sum needs every site, so a failure finds this one a step ahead of the others at most.
        # Where steps have no such sum it can be two ahead, and all go back to a checkpoint.
        self._recent: dict[int, State] = {}
        self._released: dict[str, tuple[str, str]] = {}  # place: the sites, and the content
        if (path := self.folder / "releases").exists():
            lines = [line.split() for line in read_bytes(path).decode().splitlines()]
            self._released = {line[0]: (line[1], line[2]) for line in lines if line[3:] == ["."]}

    @staticmethod
    def open(site_folder: Path) -> "RunStore | None":
        path = site_folder / "run" / _MANIFEST
        try:
            return RunStore(site_folder, RunManifest.load(path)) if path.exists() else None
        except ValueError:
            return None  # that run cannot be resumed, which must not bar a new one

    @staticmethod
    def create(site_folder: Path, manifest: RunManifest) -> "RunStore":
        """Takes the place of any earlier run, unless only another release could finish that."""
        folder, earlier = site_folder / "run", RunStore.open(site_folder)
        if earlier and earlier.manifest.release != RELEASE:
            run = earlier.manifest.run
            if not (site_folder / "models" / f"{run}.dksvd").exists():
                folder.rename(site_folder / f"run-{run}")
        with disk_access(folder):
            (folder / _MANIFEST).unlink(missing_ok=True)
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir(0o700)
            (folder / "releases").touch()
        write_atomically(folder / _MANIFEST, manifest.to_bytes(), 0o600)
        sync_folder(site_folder)
        return RunStore(site_folder, manifest)

    def _path(self, step: int) -> Path:
        return self.folder / f"{step}.checkpoint"

    def checkpoints(self) -> list[int]:
        """Step 0 needs no file."""
        with disk_access(self.folder):
            names = [path.stem for path in self.folder.glob("*.checkpoint")]
        return sorted({0, *(int(name) for name in names if name.isdecimal())})

    def states(self) -> list[int]:
        return sorted({*self.checkpoints(), *self._recent})

    def remember(self, state: State) -> None:
        self._recent = dict([*self._recent.items()][-1:]) | {state.step: state}

    def checkpoint(self, state: State, safe_step: int) -> None:
        Checkpoint(state=state).save(self._path(state.step))
        for step in self.checkpoints():
            if step < safe_step:
                self._path(step).unlink(missing_ok=True)

    def restore(self, step: int) -> State:
        """Go back to a step. Later states are dropped, since the run may now go another way."""
        if step not in self.states():
            raise Refusal(f"it has no state for step {step}")
        state = self._recent.get(step) or self._load(step)
        self._recent = {step: state}
        for later in self.checkpoints():
            if later > step:
                self._path(later).unlink()
        return state

    def _load(self, step: int) -> State:
        if step == 0:
            return first_state(self.job, self.manifest.columns)
        try:
            return Checkpoint.load(self._path(step)).state
        except DksvdError as error:
            self._path(step).replace(self._path(step).with_suffix(".damaged"))
            raise Refusal("a checkpoint is damaged; --resume will use an earlier one") from error

    def skip_to(self, sites: tuple[str, ...]) -> int:
        """The first step from which nothing has been released to another set of sites."""
        digest = _digest_of(sites)
        others = [place for place, (earlier, _) in self._released.items() if earlier != digest]
        return max((int(place.split(".")[0]) + 1 for place in others), default=0)

    def record_release(self, sites: tuple[str, ...], place: str, content: bytes) -> None:
        """On disk before the vector leaves. Other jobs keep their sites and may repeat freely."""
        if not (self.job.allow_dropouts or self.job.epsilon):
            return
        entry = _digest_of(sites), hashlib.sha256(content).hexdigest()[:32]
        earlier = self._released.get(place)
        if earlier and earlier[0] != entry[0]:
            raise Refusal("it will not sum a step again over another set of sites")
        if earlier and earlier != entry and self.job.epsilon:
            raise Refusal("a repeated step came out differently, which would overspend --epsilon")
        if not earlier:
            path = self.folder / "releases"
            with disk_access(path), path.open("a") as file:
                # The line before may have been cut short, and this one is whole only with its dot.
                file.write(f"\n{place} {entry[0]} {entry[1]} .")
                file.flush()
                os.fsync(file.fileno())
            self._released[place] = entry


def _digest_of(sites: tuple[str, ...]) -> str:
    return hashlib.sha256(" ".join(sorted(sites)).encode()).hexdigest()[:16]

"""Training on running sites."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from coordinator.conductor import Conductor, Outcome
from coordinator.journal import MAX_FRUITLESS_STEPS, Journal
from dksvd.base.errors import DksvdError
from dksvd.base.limits import WAIT_SECONDS
from dksvd.base.storage import DiskFull
from dksvd.engine.progress import OnProgress
from dksvd.methods import make_job
from dksvd.pki.folder import Folder
from dksvd.pki.roster import COORDINATOR

RESUMABLE = ". The run is kept for --resume"


def train(
    folder: str | Path,
    *,
    resume: bool = False,
    model_copy: bool = True,
    out: Path | None = None,
    wait: float = WAIT_SECONDS,
    one_machine: bool = False,
    on_progress: OnProgress = lambda progress: None,
    tell: Callable[[str], None] = lambda notice: None,
    **settings: Any,
) -> Outcome:
    """Run a job on all sites in the roster of a coordinator's folder. settings are Job's fields.

    wait is how long to wait for a site that is away. If out is given the model is saved there,
    and until it has been, the run stays resumable. one_machine says that all sites share a
    machine, where fewer connections are faster.
    """
    own = Folder(folder, COORDINATOR)
    with own.locked():
        if resume:
            journal = Journal.load(own.path)
            if make_job(**journal.job.model_dump() | settings) != journal.job:
                raise DksvdError("--resume goes on with the run's own settings: leave others out")
            if out and not journal.wants_model:
                raise DksvdError("the run began without --out, so the model stays at the sites")
        else:
            journal = Journal.begin(make_job(**settings), tuple(own.roster().members), model_copy)
            if (earlier := Journal.unfinished(own.path)) and earlier.step > MAX_FRUITLESS_STEPS:
                tell(
                    f"Without --resume, this run replaces the unfinished run {earlier.run}, "
                    f"which had reached step {earlier.step:,}."
                )
        conductor = Conductor(own, journal, wait, on_progress, tell, one_machine=one_machine)
        Journal.set_aside_other_release(own.path, tell)
        try:
            outcome = conductor.run()
            if out and outcome.model:
                outcome.model.save(out)
        except DksvdError as error:
            if conductor.journal.step > MAX_FRUITLESS_STEPS:
                raise DksvdError(f"{error}{RESUMABLE}") from None
            raise
        except DiskFull as error:
            kept = RESUMABLE if journal.is_saved(own.path) else ""
            raise DksvdError(f"{error.filename}: {error.strerror}{kept}") from error
        Journal.remove(own.path)
        return outcome

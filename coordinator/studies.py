"""Describing the sites' rows, and scoring a model on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from coordinator.conductor import Conductor, Outcome
from coordinator.journal import Journal
from dksvd.base.errors import DksvdError
from dksvd.base.limits import WAIT_SECONDS
from dksvd.engine.progress import OnProgress
from dksvd.files.reading import Reading, pop_encoder_options
from dksvd.methods import Method
from dksvd.models.cohort import Cohort
from dksvd.models.metrics import Evaluation
from dksvd.pipeline.model import Model, load_model
from dksvd.pipeline.studies import make_any_job
from dksvd.pipeline.validation import validation_job
from dksvd.pki.folder import Folder
from dksvd.pki.roster import COORDINATOR
from dksvd.simulation.federation import LocalFederation, local_tables

_MIN_ROWS_PER_NOISE = 15  # the noise alone can fill a confusion matrix with fewer

Sites = str | Path | Sequence[Any] | Mapping[str, Any]
"""A coordinator's folder for running sites, or else what `simulate` takes."""


def describe(
    sites: Sites,
    *,
    wait: float = WAIT_SECONDS,
    on_progress: OnProgress = lambda progress: None,
    tell: Callable[[str], None] = lambda notice: None,
    **settings: Any,
) -> Cohort:
    """The cohort table. settings are job options, such as label and epsilon."""
    reading = pop_encoder_options(settings)
    job = make_any_job(**settings | {"method": "describe"})
    cohort = _run(sites, reading, job, b"", wait, on_progress, tell).cohort
    assert cohort
    return cohort


def evaluate(
    model: Model | str | Path,
    sites: Sites,
    *,
    wait: float = WAIT_SECONDS,
    on_progress: OnProgress = lambda progress: None,
    tell: Callable[[str], None] = lambda notice: None,
    **settings: Any,
) -> Outcome:
    """Score a model on each site's own test rows, or on all its rows if it has none."""
    model = model if isinstance(model, Model) else load_model(model)
    content, reading = model.to_bytes(), pop_encoder_options(settings)
    if model.encoding.columns.encoder and not isinstance(sites, str | PathLike):
        reading = model.reading(**(reading.model_dump(exclude_unset=True) if reading else {}))
    job = validation_job(model, content, **settings)
    outcome = _run(sites, reading, job, content, wait, on_progress, tell)
    found = outcome.evaluation
    known = sum(map(sum, found.confusion)) if found else 0
    if found is None or known < _MIN_ROWS_PER_NOISE * found.noise:
        raise DksvdError(
            "the sites have too few rows of the model's classes for any figure to stand out from "
            "the noise: check --label and --label-map" + ", or raise --epsilon" * bool(job.epsilon)
        )
    if unknown := found.rows - known:
        note = f"About {unknown:,} rows are of classes that the model lacks, and count as errors."
        outcome = replace(outcome, notes=(note, *outcome.notes))
    if model.run and (seen := [site for site in model.run.sites if site in outcome.run.sites]):
        warning = (
            f"The model was trained at sites named {', '.join(seen)}. If it is scored on rows that "
            "it learned from, the figures flatter it: train with --folds or --leave-site-out."
        )
        return replace(outcome, notes=(warning, *outcome.notes))
    return outcome


def _run(
    sites: Sites,
    reading: Reading | None,
    job: Method,
    model: bytes,
    wait: float,
    on_progress: OnProgress,
    tell: Callable[[str], None],
) -> Outcome:
    if not isinstance(sites, str | PathLike):
        federation = LocalFederation(
            local_tables(sites, reading),
            job,
            lambda site, notice: tell(f"{site}: {notice}"),
            model=model,
        )
        run, state = federation.finish(on_progress), federation.first.state
        return Outcome(None, run, state.get(Evaluation), state.notes, cohort=state.get(Cohort))
    if reading:
        raise DksvdError("running sites choose their own encoder: give it to `dksvd serve`")
    own = Folder(sites, COORDINATOR)
    with own.locked():
        Journal.require_no_training(own.path)
        Journal.set_aside_other_release(own.path, tell)
        journal = Journal.begin(job, tuple(own.roster().members), wants_model=False)
        try:
            return Conductor(own, journal, wait, on_progress, tell, model).run()
        finally:
            if journal.is_saved(own.path):  # It is short, so it is never resumed.
                Journal.remove(own.path)

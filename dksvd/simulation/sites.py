"""A federation in one process: the daemons' code, over in-memory links."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from dksvd.data.table import SiteTables
from dksvd.engine.job import Job, make_job
from dksvd.engine.progress import OnProgress
from dksvd.engine.site import Site
from dksvd.files.frames import as_table
from dksvd.pipeline.model import Model, make_model
from dksvd.pipeline.run_record import RunRecord
from dksvd.pipeline.topology import build_graph, make_plan
from dksvd.simulation.federation import LocalFederation, Observer


def federate(
    tables: Mapping[str, SiteTables],
    job: Job,
    tell_owner: Callable[[str, str], None] = lambda site, notice: None,
    observer: Observer | None = None,
) -> LocalFederation:
    """The sites, ready for their first step."""
    plan = make_plan(build_graph(list(tables), job), job)
    sites = {
        name: Site(job, table, test_table, len(tables), name, partial(tell_owner, name))
        for name, (table, test_table) in tables.items()
    }
    return LocalFederation(sites, plan, observer)


def run_in_process(federation: LocalFederation, on_progress: OnProgress | None = None) -> Model:
    """Train to the end, and return the first site's model."""
    start = time.perf_counter()
    federation.run(on_progress)
    plan, first = federation.plan, federation.first
    run = RunRecord(
        sites=plan.sites,
        edges=plan.edges,
        tree=plan.parents,
        train_seconds=time.perf_counter() - start,
        rounds=first.aggregator.rounds,
        phase_seconds=federation.seconds,
        phase_bytes=federation.bytes,
    )
    return make_model(first.site.job, first.state, run)


def simulate(
    sites: Sequence[tuple[Any, Any]], on_progress: OnProgress | None = None, **settings: Any
) -> Model:
    """Train on one (x, y) for each site, arrays or data frames. settings are Job's fields."""
    names = [f"site{number}" for number in range(1, len(sites) + 1)]
    tables = {name: (as_table(x, y, name), None) for name, (x, y) in zip(names, sites, strict=True)}
    return run_in_process(federate(tables, make_job(**settings)), on_progress)

"""All sites in one process, running the daemons' code. With one site it is pooled training."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from dksvd.aggregation.aggregator import Aggregator
from dksvd.aggregation.masks import Masks
from dksvd.aggregation.mixing import Exchange
from dksvd.aggregation.plan import MixingPlan
from dksvd.base.errors import DksvdError, Refusal
from dksvd.data.sampling import thinned
from dksvd.data.schema import Schema
from dksvd.data.table import SiteTables, Table
from dksvd.engine.offers import Offer, agree, make_offer
from dksvd.engine.progress import OnProgress
from dksvd.engine.site import Site
from dksvd.engine.trainer import Trainer
from dksvd.files.frames import as_table
from dksvd.files.reading import Reading, make_reading, pop_encoder_options
from dksvd.methods import Method, make_job
from dksvd.pipeline.model import Model, make_model
from dksvd.pipeline.run_record import RunRecord
from dksvd.pipeline.stages import first_state, make_trainer
from dksvd.pipeline.validation import received_model
from dksvd.simulation.links import Observer, deliver
from dksvd.sparse.threads import serial_blas


class LocalFederation:
    """The sites, ready for their first step."""

    def __init__(
        self,
        tables: Mapping[str, SiteTables],
        job: Method,
        tell_owner: Callable[[str, str], None] = lambda site, notice: None,
        observer: Observer | None = None,
        model: bytes = b"",
    ) -> None:
        """model is the file of one to evaluate, if that is the job."""
        self.job, self.plan, self.observer = job, _plan(tuple(tables), job), observer
        self.seconds: dict[str, float] = defaultdict(float)
        self.bytes: Counter[str] = Counter()
        agreed = agree({name: _offer(job, *own) for name, own in tables.items()}, job)
        state, sites, given = first_state(job, agreed), {}, received_model(job, model)
        for name, (table, test) in tables.items():
            if (one_in := agreed.thinning) > 1:
                seed = int.from_bytes(secrets.token_bytes(32)) if job.protected else job.seed
                table, test = thinned(table, one_in, seed), test and thinned(test, one_in, seed)
            tell = partial(tell_owner, name)
            sites[name] = Site(job, table, test, len(tables), name, tell, self.plan.sites)
        # In an exact sum masks cancel to the bit, so they are worth their time only to an observer.
        masks = fresh_masks(self.plan) if job.protected and (observer or self.plan.gossip) else {}
        self.trainers: dict[str, Trainer] = {}
        for name, site in sites.items():
            secret = secrets.token_bytes(32)
            aggregator = Aggregator(name, self.plan, job.safeguards, secret, masks.get(name))
            self.trainers[name] = make_trainer(job, site, aggregator, state, given)
        self.first = self.trainers[self.plan.sites[0]]

    def run(self, on_progress: OnProgress | None = None) -> Model:
        """Train to the end, and return the first site's model."""
        run = self.finish(on_progress)
        return make_model(self.job, self.first.state, run)

    def finish(self, on_progress: OnProgress | None = None) -> RunRecord:
        start = time.perf_counter()
        while not self.first.finished:
            if on_progress:
                on_progress(self.first.progress)
            self.step()
        return RunRecord(
            sites=self.plan.sites,
            edges=self.plan.edges,
            tree=self.plan.parents,
            train_seconds=time.perf_counter() - start,
            rounds=self.first.aggregator.rounds,
            phase_seconds=self.seconds,
            phase_bytes=self.bytes,
        )

    def step(self) -> None:
        with self._timing("coding"):
            for trainer in self.trainers.values():
                trainer.code()
        for phase, work in ("consensus", Trainer.consensus), ("update", Trainer.update):
            with self._timing(phase):
                running = {name: work(own) for name, own in self.trainers.items()}
                deliver(running, partial(self._count, phase))

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with serial_blas():
            yield
        self.seconds[phase] += time.perf_counter() - start

    def _count(self, phase: str, sender: str, receiver: str, exchange: Exchange) -> None:
        self.bytes[phase] += exchange.vector.nbytes
        if self.observer:
            self.observer(sender, receiver, exchange)


def _plan(sites: tuple[str, ...], job: Method) -> MixingPlan:
    if len(sites) == 1:
        return MixingPlan(sites=sites)
    from dksvd.pipeline.topology import build_graph, make_plan  # networkx takes a while to load

    return make_plan(build_graph(sites, job), job)


def _offer(job: Method, table: Table, test: Table | None) -> Offer:
    """The caller owns all the rows here, so a refusal can come with its private cause."""
    try:
        return make_offer(Schema(table), job, None if test is None else Schema(test))
    except Refusal as refusal:
        cause = f" ({refusal.__cause__})" if refusal.__cause__ else ""
        raise Refusal(f"{table.source}: {refusal}{cause}") from None


def fresh_masks(plan: MixingPlan) -> dict[str, Masks]:
    keys = {name: X25519PrivateKey.generate() for name in plan.sites}
    roster = {name: key.public_key().public_bytes_raw() for name, key in keys.items()}
    return {name: Masks(name, key, roster, b"new keys") for name, key in keys.items()}


def fit(
    table: Table,
    job: Method,
    test_table: Table | None = None,
    on_progress: OnProgress | None = None,
) -> Model:
    """Train on one table."""
    return LocalFederation({"local": (table, test_table)}, job).run(on_progress).replace(run=None)


def local_tables(
    sites: Sequence[Any] | Mapping[str, Any], reading: Reading | None = None
) -> dict[str, SiteTables]:
    """Each site is a data frame or a pair (x, y). A mapping gives the sites their names.

    A site may also be a folder of images and, with a reading, x may hold texts or images.
    """
    if hasattr(sites, "columns") or isinstance(sites, str) or not len(sites):
        raise DksvdError("give a list with a data frame, or a pair (x, y), for each site")
    if not isinstance(sites, Mapping):
        sites = {f"site{number}": own for number, own in enumerate(sites, 1)}
    tables: dict[str, SiteTables] = {}
    for name, own in sites.items():
        paired = isinstance(own, tuple | list) and len(own) == 2
        x, y = own if paired else (own, None)
        if isinstance(x, Table):
            tables[str(name)] = x, y
        elif reading or isinstance(x, str | Path):
            from dksvd.files.raw_inputs import as_encoded_table

            tables[str(name)] = as_encoded_table(x, y, reading or make_reading(), str(name)), None
        else:
            tables[str(name)] = as_table(x, y, str(name)), None
    return tables


def simulate(
    sites: Sequence[Any] | Mapping[str, Any], on_progress: OnProgress | None = None, **settings: Any
) -> Model:
    """Train on a data frame, or on a pair (x, y), for each site. settings are job options."""
    reading, job = pop_encoder_options(settings), make_job(**settings)
    return LocalFederation(local_tables(sites, reading), job).run(on_progress)

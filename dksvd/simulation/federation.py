"""All sites in one process, over in-memory links. With one site this is centralised training."""

import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from dksvd.aggregation.aggregator import Aggregator
from dksvd.aggregation.masks import Masks
from dksvd.aggregation.mixing import Exchange, Exchanges, Result
from dksvd.aggregation.plan import MixingPlan
from dksvd.base.errors import Refusal
from dksvd.data.schema import Schema
from dksvd.data.table import Table
from dksvd.engine.job import Job
from dksvd.engine.offers import agree, make_offer
from dksvd.engine.progress import OnProgress, progress_of
from dksvd.engine.site import Site
from dksvd.engine.trainer import Trainer, first_state
from dksvd.pipeline.model import Model, make_model
from dksvd.sparse.threads import serial_blas

Observer = Callable[[str, str, Exchange], None]
"""Told the sender, the receiver and the exchange of every vector sent."""


@contextmanager
def _speaking_for(site: str) -> Iterator[None]:
    """The caller owns all the rows here, so a refusal can come with its private cause."""
    try:
        yield
    except Refusal as refusal:
        cause = f" ({refusal.__cause__})" if refusal.__cause__ else ""
        raise Refusal(f"{site}: {refusal}{cause}") from None


class LocalFederation:
    def __init__(
        self, sites: Mapping[str, Site], plan: MixingPlan, observer: Observer | None = None
    ) -> None:
        self.plan, self.observer = plan, observer
        self.seconds: dict[str, float] = defaultdict(float)
        self.bytes: Counter[str] = Counter()
        job, offers = sites[plan.sites[0]].job, {}
        for name, site in sites.items():
            with _speaking_for(site.table.source):
                test_schema = None if site.test_table is None else Schema(site.test_table)
                offers[name] = make_offer(site.schema, job, test_schema)
        state = first_state(job, agree(offers, job))
        # On the tree masks cancel to the bit, so they are worth their time only to an observer.
        masks = fresh_masks(plan) if job.protected and (observer or plan.gossip) else {}
        self.trainers = {
            name: Trainer(
                site, Aggregator(name, plan, job, secrets.token_bytes(32), masks.get(name)), state
            )
            for name, site in sites.items()
        }
        self.first = self.trainers[plan.sites[0]]

    def run(self, on_progress: OnProgress | None = None) -> None:
        while not self.first.finished:
            if on_progress:
                on_progress(progress_of(self.first))
            self.step()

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


def deliver(sites: Mapping[str, Exchanges[Result]], observer: Observer) -> dict[str, Result]:
    """Run each site until it has to wait, in turn, until all have returned."""
    links: dict[tuple[str, str], deque[np.ndarray]] = defaultdict(deque)
    waiting: dict[str, tuple[str, ...]] = {}
    results: dict[str, Result] = {}
    while running := [name for name in sites if name not in results]:
        ready = [name for name in running if all(links[p, name] for p in waiting.get(name, ()))]
        assert ready, "the sites disagree on the sums of a step"
        for name in ready:
            arrived = [links[peer, name].popleft() for peer in waiting.get(name, ())]
            try:
                exchange = sites[name].send(arrived) if name in waiting else next(sites[name])
            except StopIteration as end:
                results[name] = end.value
                continue
            waiting[name] = exchange.wait_for
            for peer in exchange.send_to:
                links[name, peer].append(exchange.vector)
                observer(name, peer, exchange)
    return results


def fresh_masks(plan: MixingPlan) -> dict[str, Masks]:
    keys = {name: X25519PrivateKey.generate() for name in plan.sites}
    roster = {name: key.public_key().public_bytes_raw() for name, key in keys.items()}
    return {name: Masks(name, key, roster, b"new keys") for name, key in keys.items()}


def fit(
    table: Table, job: Job, test_table: Table | None = None, on_progress: OnProgress | None = None
) -> Model:
    """Train on one table."""
    alone = LocalFederation({"local": Site(job, table, test_table)}, MixingPlan(sites=("local",)))
    alone.run(on_progress)
    return make_model(job, alone.first.state)

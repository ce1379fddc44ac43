"""In-memory links between sites that take turns on one thread."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping

import numpy as np

from dksvd.aggregation.mixing import Exchange, Exchanges, Result

Observer = Callable[[str, str, Exchange], None]
"""Told the sender, the receiver and the exchange of every vector sent."""


def deliver(sites: Mapping[str, Exchanges[Result]], observer: Observer) -> dict[str, Result]:
    """Run each site until it has to wait, in turn, until all have returned."""
    links: dict[tuple[str, str], deque[np.ndarray]] = defaultdict(deque)
    waiting: dict[str, tuple[str, ...]] = {}
    results: dict[str, Result] = {}

    def can_go_on(name: str) -> bool:
        return all(links[peer, name] for peer in waiting.get(name, ()))

    while running := [name for name in sites if name not in results]:
        ready = [name for name in running if can_go_on(name)]
        assert ready, "the sites disagree on the sums of a step"
        for name in ready:
            try:
                while can_go_on(name):
                    arrived = [links[peer, name].popleft() for peer in waiting.get(name, ())]
                    exchange = sites[name].send(arrived) if name in waiting else next(sites[name])
                    waiting[name] = exchange.wait_for
                    for peer in exchange.send_to:
                        links[name, peer].append(exchange.vector)
                        observer(name, peer, exchange)
            except StopIteration as end:
                results[name] = end.value
    return results

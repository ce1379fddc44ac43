"""One site's part in the two ways of adding vectors."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from dksvd.aggregation.contribution import Kind
from dksvd.aggregation.plan import MixingPlan


@dataclass(frozen=True)
class Exchange:
    """Send vector to some neighbours, then wait for a vector of its type and size from others.

    Nobody changes a vector once it is sent or received, so in memory it needs no copy.
    """

    kind: Kind
    vector: np.ndarray
    send_to: tuple[str, ...]
    wait_for: tuple[str, ...]


Result = TypeVar("Result")
Exchanges: TypeAlias = Generator[Exchange, list[np.ndarray], Result]


def tree_sum(plan: MixingPlan, site: str, kind: Kind, words: np.ndarray) -> Exchanges[np.ndarray]:
    """Up the tree and down again. Integer addition has no order, so all get the same bits."""
    children = plan.children(site)
    if children:
        for part in (yield Exchange(kind, words, (), children)):
            words += part
    if site in plan.parents:
        parent = (plan.parents[site],)
        (words,) = yield Exchange(kind, words, parent, parent)
    if children:
        yield Exchange(kind, words, children, ())
    return words


def gossip_sum(plan: MixingPlan, site: str, kind: Kind, now: np.ndarray) -> Exchanges[np.ndarray]:
    """The sites' average, times their number."""
    peers, weights, before = plan.gossips_with(site), plan.weights[site], now
    for step in plan.gossip:
        theirs = yield Exchange(kind, now, peers, peers)
        mixed = now * (step.mixed * weights[site] + step.own)
        for peer, vector in zip(peers, theirs, strict=True):
            mixed += vector * (step.mixed * weights[peer])
        if step.before:
            mixed += before * step.before
        before, now = now, mixed
    return now * len(plan.sites)

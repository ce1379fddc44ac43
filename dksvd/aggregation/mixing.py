"""One site's part in the ways of adding vectors."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from dksvd.aggregation.contribution import Kind
from dksvd.aggregation.plan import MixingPlan, Place

_MIN_PART_BYTES = 32_768  # a smaller part would save less time on a link than its messages cost
MAX_DIRECT_BYTES = 2 * _MIN_PART_BYTES
"""A longer vector is better cut into parts."""


@dataclass(frozen=True)
class Exchange:
    """Send vector to some neighbours, then wait for a vector of its type and size from others.

    Nobody changes a vector once it is sent or received, so in memory it needs no copy.
    """

    kind: Kind
    vector: np.ndarray
    send_to: tuple[str, ...]
    wait_for: tuple[str, ...]
    part: tuple[int, int] = 0, 1  # which part of the sum's vector this is, and of how many


Result = TypeVar("Result")
Exchanges: TypeAlias = Generator[Exchange, list[np.ndarray], Result]


def tree_sum(places: Sequence[Place], kind: Kind, words: np.ndarray) -> Exchanges[np.ndarray]:
    """Up the trees and down again. Integer addition has no order, so all get the same bits.

    A long vector is cut into parts, each for a tree of its own. Where every site is a neighbour of
    each root, that is a reduce-scatter and an all-gather. All sites take the parts level by level,
    so both ends of a link agree on their order, and no two sites wait for each other.
    """
    count = max(1, min(len(places), words.nbytes // _MIN_PART_BYTES))
    parts, order = np.array_split(words, count), list(enumerate(places[:count]))
    for at, place in sorted(order, key=lambda item: -item[1].level):
        if place.children:
            for theirs in (yield Exchange(kind, parts[at], (), place.children, (at, count))):
                parts[at] += theirs
        if place.parent:
            yield Exchange(kind, parts[at], place.parent, (), (at, count))
    for at, place in sorted(order, key=lambda item: item[1].level):
        if place.parent:
            (parts[at],) = yield Exchange(kind, parts[at], (), place.parent, (at, count))
        if place.children:
            yield Exchange(kind, parts[at], place.children, (), (at, count))
    return np.concatenate(parts)


def direct_sum(peers: tuple[str, ...], kind: Kind, words: np.ndarray) -> Exchanges[np.ndarray]:
    """Each site sends to all the others, which takes one hop where a tree takes two."""
    return sum((yield Exchange(kind, words, peers, peers)), words)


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

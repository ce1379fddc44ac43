"""The mixing plan: who sends to whom in each round of a sum, and with what weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Self

from pydantic import model_validator

from dksvd.base.records import Record

MASK_SIZE = 2.0**16
"""A gossip mask, as a multiple of the sensitivity. Float64 keeps 37 more bits for the sum."""
# With more, sending each vector to all the others would take three times the messages of a tree.
_MAX_DIRECT_SITES = 5


class Round(Record):
    """x ← mixed·Wx + own·x + before·x of the round before. The default is the paper's x ← Wx."""

    mixed: float = 1.0
    own: float = 0.0
    before: float = 0.0


@dataclass(frozen=True)
class Place:
    """Where a site stands in one spanning tree."""

    level: int  # the root's is zero
    parent: tuple[str, ...]  # empty for the root
    children: tuple[str, ...]


class MixingPlan(Record):
    sites: tuple[str, ...]
    edges: tuple[tuple[str, str], ...] = ()
    parents: dict[str, str] = {}  # exact: a spanning tree; the root has no entry
    more_trees: tuple[dict[str, str], ...] = ()  # each carries a part of a long vector
    weights: dict[str, dict[str, float]] = {}  # gossip: each site's row, itself included
    gossip: tuple[Round, ...] = ()  # none for exact

    @property
    def trees(self) -> tuple[dict[str, str], ...]:
        return self.parents, *self.more_trees

    def places(self, site: str) -> list[Place]:
        return [
            Place(
                _level(tree, site),
                (tree[site],) if site in tree else (),
                tuple(child for child, parent in tree.items() if parent == site),
            )
            for tree in self.trees
        ]

    def gossips_with(self, site: str) -> tuple[str, ...]:
        return tuple(peer for peer in self.weights.get(site, {}) if peer != site)

    def direct_peers(self, site: str) -> tuple[str, ...]:
        """All the other sites, if they are few and all linked to each other; or else none."""
        if len(self.sites) > _MAX_DIRECT_SITES:
            return ()
        linked = {frozenset(edge) for edge in self.edges}
        complete = all(frozenset(pair) in linked for pair in combinations(self.sites, 2))
        return tuple(peer for peer in self.sites if complete and peer != site)

    def neighbours(self, site: str) -> set[str]:
        """The sites that this one exchanges frames with."""
        in_trees = (peer for place in self.places(site) for peer in place.parent + place.children)
        return {*in_trees, *self.direct_peers(site), *self.gossips_with(site)}

    def depth(self) -> int:
        """That of the first tree. The others are chosen to be no deeper."""
        return tree_depth(self.parents)

    @model_validator(mode="after")
    def _spans_the_sites(self) -> Self:
        sites = set(self.sites)
        linked = {frozenset(edge) for edge in self.edges}
        used = [edge for tree in self.trees for edge in tree.items()]
        used += [(a, b) for a in sites for b in self.gossips_with(a)]
        if len(sites) != len(self.sites) or any(len(t) != len(sites) - 1 for t in self.trees):
            raise ValueError("a tree does not span the sites")
        if not all({*edge} <= sites and frozenset(edge) in linked for edge in used):
            raise ValueError("the plan uses an edge that is not in the graph")
        if self.gossip and not all(site in self.weights.get(site, {}) for site in sites):
            raise ValueError("the gossip weights leave out a site")
        for tree in self.trees:
            tree_depth(tree)  # it refuses a cycle
        return self


def tree_depth(parents: Mapping[str, str]) -> int:
    return max((_level(parents, site) for site in parents), default=0)


def _level(parents: Mapping[str, str], site: str) -> int:
    for level in range(len(parents) + 1):
        if site not in parents:
            return level
        site = parents[site]
    raise ValueError("a tree has a cycle")

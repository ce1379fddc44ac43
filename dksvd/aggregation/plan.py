"""The mixing plan: who sends to whom in each round of a sum, and with what weight."""

from typing import Self

from pydantic import model_validator

from dksvd.base.records import Record

MASK_SIZE = 2.0**16
"""A gossip mask, as a multiple of the sensitivity. Float64 keeps 37 more bits for the sum."""


class Round(Record):
    """x ← mixed·Wx + own·x + before·x of the round before. The default is the paper's x ← Wx."""

    mixed: float = 1.0
    own: float = 0.0
    before: float = 0.0


class MixingPlan(Record):
    sites: tuple[str, ...]
    edges: tuple[tuple[str, str], ...] = ()
    parents: dict[str, str] = {}  # exact: a spanning tree; the root has no entry
    weights: dict[str, dict[str, float]] = {}  # gossip: each site's row, itself included
    gossip: tuple[Round, ...] = ()  # none for exact

    def children(self, site: str) -> tuple[str, ...]:
        return tuple(child for child, parent in self.parents.items() if parent == site)

    def gossips_with(self, site: str) -> tuple[str, ...]:
        return tuple(peer for peer in self.weights.get(site, {}) if peer != site)

    def neighbours(self, site: str) -> set[str]:
        """The sites that this one exchanges frames with."""
        above = [self.parents[site]] if site in self.parents else []
        return {*above, *self.children(site), *self.gossips_with(site)}

    def depth(self) -> int:
        return max(map(self._level, self.sites))

    def _level(self, site: str) -> int:
        for level in range(len(self.sites)):
            if site not in self.parents:
                return level
            site = self.parents[site]
        raise ValueError("the tree has a cycle")

    @model_validator(mode="after")
    def _spans_the_sites(self) -> Self:
        sites = set(self.sites)
        linked = {frozenset(edge) for edge in self.edges}
        used = [*self.parents.items(), *((a, b) for a in sites for b in self.gossips_with(a))]
        if len(sites) != len(self.sites) or len(self.parents) != len(sites) - 1:
            raise ValueError("the tree does not span the sites")
        if not all({*edge} <= sites and frozenset(edge) in linked for edge in used):
            raise ValueError("the plan uses an edge that is not in the graph")
        if self.gossip and not all(site in self.weights.get(site, {}) for site in sites):
            raise ValueError("the gossip weights leave out a site")
        self.depth()
        return self

"""The graph of sites, and the mixing plan that follows from it."""

import math
from collections import Counter
from collections.abc import Sequence

import networkx as nx
import numpy as np

from dksvd.aggregation.plan import MixingPlan, Round, tree_depth
from dksvd.base.errors import DksvdError
from dksvd.base.limits import MAX_SITES
from dksvd.engine.job import Job
from dksvd.pipeline.gossip import given_weights, metropolis, plan_rounds

_MAX_CHILDREN = 12  # more would make one site's link the bottleneck of every sum
# With so many, no site of a complete graph sends over 2.5 copies of a long vector. More trees would
# gain little, and each needs links of its own.
_MAX_TREES = 8


def build_graph(sites: Sequence[str], job: Job) -> nx.Graph:
    if not 1 <= len(sites) <= MAX_SITES:
        raise DksvdError(f"there are {len(sites):,} sites; the limit is 1 to {MAX_SITES:,}")
    if job.protected and len(sites) > 1 and job.colluders >= len(sites):
        raise DksvdError(f"--colluders must be below the number of sites, {len(sites)}")
    shapes = {
        "complete": nx.complete_graph,
        "ring": nx.cycle_graph,
        "line": nx.path_graph,
        "star": nx.star_graph,
        "random": lambda names: _random_graph(names, job.seed),
    }
    graph = nx.empty_graph(sites)
    if shape := shapes.get(job.topology.strip().lower()):
        graph.add_edges_from((a, b) for a, b in shape(list(sites)).edges if a != b)
    else:
        graph.add_edges_from(_edge(text, sites) for text in job.topology.split(",") if text.strip())
    require_connected(graph)
    return graph


def require_connected(graph: nx.Graph) -> None:
    largest, *others = sorted(nx.connected_components(graph), key=len, reverse=True)
    if others:
        apart = ", ".join(sorted(set().union(*others)))
        raise DksvdError(
            f"the topology is disconnected: no path leads from {apart} to {min(largest)}"
        )


def _random_graph(sites: Sequence[str], seed: int) -> nx.Graph:
    """Erdős–Rényi, dense enough to be connected within a few draws."""
    random = np.random.default_rng(seed)
    chance = min(0.5, 3 * math.log(len(sites) + 1) / len(sites))
    while True:
        linked = np.triu(random.random((len(sites),) * 2) < chance, 1)
        if nx.is_connected(graph := nx.from_numpy_array(linked)):
            return nx.relabel_nodes(graph, dict(enumerate(sites)))


def _edge(text: str, sites: Sequence[str]) -> tuple[str, str]:
    """Two names joined by '-' or ':'. Names may hold hyphens, so each place is tried."""
    cuts = [(text[:at].strip(), text[at + 1 :].strip()) for at, c in enumerate(text) if c in "-:"]
    edges = [(a, b) for a, b in cuts if a in sites and b in sites and a != b]
    if len(edges) != 1:
        raise DksvdError(
            "--topology takes complete, ring, line, star, random or edges such as a-b,b-c; "
            f"{text.strip()!r} is not one pair of the sites {', '.join(sites)}"
        )
    return edges[0]


def make_plan(graph: nx.Graph, job: Job, one_machine: bool = False) -> MixingPlan:
    """Sites on one machine have no links of their own to relieve, so they get a single tree."""
    sites = tuple(graph)
    weights: dict[str, dict[str, float]] = {}
    rounds: tuple[Round, ...] = ()
    if job.consensus == "gossip" and len(sites) > 1:
        matrix = given_weights(graph, job) if job.mixing_weights else metropolis(graph)
        weights = {
            site: {peer: w for peer, w in zip(sites, row, strict=True) if w or peer == site}
            for site, row in zip(sites, matrix.tolist(), strict=True)
        }
        rounds = plan_rounds(matrix, job)
    first, *others = _trees(graph, 1 if one_machine else _MAX_TREES)
    return MixingPlan(
        sites=sites,
        edges=tuple(graph.edges),
        parents=first,
        more_trees=tuple(others),
        weights=weights,
        gossip=rounds,
    )


def _trees(graph: nx.Graph, max_trees: int) -> list[dict[str, str]]:
    """A tree from the center, and any that relieve the busiest site without being deeper."""
    center = next(iter(graph)) if nx.density(graph) == 1 else nx.center(graph)[0]
    trees = [_tree(graph, center, Counter())]
    load, untried = _degrees(trees[0]), [site for site in graph if site != center]
    for _ in range(min(len(untried), 2 * max_trees)):
        if len(trees) == max_trees:
            break
        untried.remove(root := min(untried, key=load.__getitem__))
        tree = _tree(graph, root, load)
        shared = load + _degrees(tree)
        relieves = max(shared.values()) * len(trees) < max(load.values()) * (len(trees) + 1)
        if relieves and tree_depth(tree) <= tree_depth(trees[0]):
            trees, load = [*trees, tree], shared
    return trees


def _degrees(parents: dict[str, str]) -> Counter[str]:
    """The vectors that each site sends in a sum on this tree."""
    return Counter([*parents, *parents.values()])


def _tree(graph: nx.Graph, root: str, load: Counter[str]) -> dict[str, str]:
    """Breadth first, with idle sites on top. A site takes extra children only if no other can."""
    reached = [root]
    parents: dict[str, str] = {}
    while len(reached) < len(graph):
        for site in reached:
            free = [peer for peer in graph[site] if peer not in parents and peer != root]
            children = sorted(free, key=load.__getitem__)[:_MAX_CHILDREN]
            parents |= dict.fromkeys(children, site)
            reached += children
            if len(reached) == len(graph):
                break
    return parents

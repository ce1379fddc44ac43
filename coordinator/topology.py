"""The graph of sites, and the mixing plan that follows from it."""

import math
from collections.abc import Sequence

import networkx as nx
import numpy as np

from dksvd.consensus.plan import MASK_SIZE, MixingPlan
from dksvd.errors import DksvdError
from dksvd.job import Job
from dksvd.limits import MOST_SITES

_MOST_CHILDREN = 12  # more would make one site's link the bottleneck of every sum
_MOST_ROUNDS = 100_000


def build_graph(sites: Sequence[str], job: Job) -> nx.Graph:
    if not 1 <= len(sites) <= MOST_SITES:
        raise DksvdError(f"there are {len(sites):,} sites; the limit is 1 to {MOST_SITES:,}")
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


def make_plan(graph: nx.Graph, job: Job) -> MixingPlan:
    sites = tuple(graph)
    weights: dict[str, dict[str, float]] = {}
    momenta: tuple[float, ...] = ()
    if job.consensus == "gossip" and len(sites) > 1:
        matrix = _given_weights(graph, job) if job.mixing_weights else _metropolis(graph)
        weights = {
            site: {peer: w for peer, w in zip(sites, row, strict=True) if w or peer == site}
            for site, row in zip(sites, matrix.tolist(), strict=True)
        }
        momenta = _momenta(matrix, job)
    return MixingPlan(
        sites=sites,
        edges=tuple(graph.edges),
        parents=_tree(graph),
        weights=weights,
        momenta=momenta,
    )


def _tree(graph: nx.Graph) -> dict[str, str]:
    """Breadth first from the center. A site takes extra children only if nobody else can."""
    complete = nx.density(graph) == 1
    reached = [next(iter(graph)) if complete else nx.center(graph)[0]]
    parents: dict[str, str] = {}
    while len(reached) < len(graph):
        for site in reached:
            free = [peer for peer in graph[site] if peer not in parents and peer != reached[0]]
            parents |= dict.fromkeys(free[:_MOST_CHILDREN], site)
            reached += free[:_MOST_CHILDREN]
    return parents


def _metropolis(graph: nx.Graph) -> np.ndarray:
    """1/(1 + the larger degree) on each edge. Every site keeps some weight, so even rings mix."""
    linked = nx.to_numpy_array(graph, weight=None)
    degrees = linked.sum(axis=1)
    matrix = linked / (1 + np.maximum.outer(degrees, degrees))
    return matrix + np.diag(1 - matrix.sum(axis=1))


def _given_weights(graph: nx.Graph, job: Job) -> np.ndarray:
    names, count = sorted(graph), len(graph)
    if [len(row) for row in job.mixing_weights] != [count] * count:
        raise DksvdError(f"--mixing-weights must be {count}×{count}, for {', '.join(names)}")
    order = [names.index(site) for site in graph]
    matrix = np.array(job.mixing_weights)[np.ix_(order, order)]
    sums = np.append(matrix.sum(axis=0), matrix.sum(axis=1))
    if matrix.min() < 0 or np.abs(sums - 1).max() > 1e-3:
        raise DksvdError("--mixing-weights must not be negative, and each row and column sums to 1")
    if np.abs(matrix - matrix.T).max() > 1e-9:
        raise DksvdError("--mixing-weights must be symmetric, since an edge carries both ways")
    sites = list(graph)
    for a, b in zip(*np.nonzero(np.triu(matrix, 1)), strict=True):
        if not graph.has_edge(sites[a], sites[b]):
            raise DksvdError(
                f"--mixing-weights joins {sites[a]} and {sites[b]}, which have no edge"
            )
    # Typed weights such as 0.3333 are rounded, and masks cancel only if the sums are exactly 1.
    matrix = np.triu(matrix, 1) + np.triu(matrix, 1).T
    return matrix + np.diag(1 - matrix.sum(axis=1))


def _momenta(matrix: np.ndarray, job: Job) -> tuple[float, ...]:
    """Chebyshev's ω for each round, for as many rounds as the tolerance needs.

    With λ the second largest |eigenvalue|, t rounds shrink the sites' differences by T_t(1/λ).
    """
    sites = len(matrix)
    second = float(np.abs(np.linalg.eigvalsh(matrix - 1 / sites)).max())
    if second > 1 - 1e-7:
        raise DksvdError("--mixing-weights never converge: give each site and link some weight")
    if job.gossip_rounds:
        return (1.0,) * job.gossip_rounds
    shrink = (MASK_SIZE * sites if job.protected else 1) * sites**1.5 / job.gossip_tolerance
    if second * shrink <= 1 or second < 1e-14:
        return (1.0,)
    rounds = math.ceil(math.acosh(shrink) / math.acosh(1 / second))
    if rounds > _MOST_ROUNDS:
        raise DksvdError(f"gossip would need {rounds:,} rounds a sum: add edges, or use exact")
    momenta = [1.0, 2 / (2 - second**2)]
    while len(momenta) < rounds:
        momenta.append(1 / (1 - second**2 * momenta[-1] / 4))
    return tuple(momenta[:rounds])

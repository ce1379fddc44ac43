"""Gossip's mixing matrix W, and the rounds that bring the sites to its average."""

import math

import networkx as nx
import numpy as np

from dksvd.aggregation.plan import MASK_SIZE, Round
from dksvd.base.errors import DksvdError
from dksvd.engine.job import Job

_MAX_ROUNDS = 100_000


def metropolis(graph: nx.Graph) -> np.ndarray:
    """1/(1 + the larger degree) on each edge. Every site keeps some weight, so even rings mix."""
    linked = nx.to_numpy_array(graph, weight=None)
    degrees = linked.sum(axis=1)
    matrix = linked / (1 + np.maximum.outer(degrees, degrees))
    return matrix + np.diag(1 - matrix.sum(axis=1))


def given_weights(graph: nx.Graph, job: Job) -> np.ndarray:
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


def plan_rounds(matrix: np.ndarray, job: Job) -> tuple[Round, ...]:
    """The plain rounds that were asked for, or else the fewest that meet the tolerance."""
    sites = len(matrix)
    others = np.linalg.eigvalsh(matrix)[:-1]  # the last is 1, and belongs to the average
    second = float(np.abs(others).max())
    if second > 1 - 1e-7:
        raise DksvdError("--mixing-weights never converge: give each site and link some weight")
    if job.gossip_rounds:
        return (Round(),) * job.gossip_rounds
    size = MASK_SIZE * sites if job.protected else 1  # of a site's vector, in rows' bounds
    rounds = _chebyshev(second, size * sites**1.5 / job.gossip_tolerance)
    roots = _distinct(others)
    if len(roots) < len(rounds):
        finite = tuple(Round(mixed=1 / (1 - root), own=root / (root - 1)) for root in roots)
        if size * _error(matrix, finite) < job.gossip_tolerance:
            return finite
    return rounds


def _chebyshev(second: float, shrink: float) -> tuple[Round, ...]:
    """With λ the second largest |eigenvalue|, t rounds shrink the differences by T_t(1/λ)."""
    if second * shrink <= 1 or second < 1e-14:
        return (Round(),)
    rounds = math.ceil(math.acosh(shrink) / math.acosh(1 / second))
    if rounds > _MAX_ROUNDS:
        raise DksvdError(f"gossip would need {rounds:,} rounds a sum: add edges, or use exact")
    momenta = [1.0, 2 / (2 - second**2)]
    while len(momenta) < rounds:
        momenta.append(1 / (1 - second**2 * momenta[-1] / 4))
    return tuple(Round(mixed=momentum, before=1 - momentum) for momentum in momenta[:rounds])


def _distinct(eigenvalues: np.ndarray) -> list[float]:
    """One round of W − λ removes an eigenvalue for good, and a small graph has few of them.

    Each comes as far as it can from those before it (Leja's order), which keeps the vectors short.
    """
    left = eigenvalues[np.append(True, np.diff(eigenvalues) > 1e-9)]
    ordered, distance = [], np.abs(1 - left)
    for _ in left:
        ordered.append(float(left[distance.argmax()]))
        distance *= np.abs(left - ordered[-1])
        distance /= distance.max() or 1
    return ordered


def _error(matrix: np.ndarray, rounds: tuple[Round, ...]) -> float:
    """In the sum of values of size one. Such rounds are exact, but magnify rounding."""
    start = np.random.default_rng(0).uniform(-1, 1, (len(matrix), 256))
    now = start
    with np.errstate(all="ignore"):
        for step in rounds:
            now = step.mixed * (matrix @ now) + step.own * now
    return float(np.abs(len(matrix) * now - start.sum(axis=0)).max())

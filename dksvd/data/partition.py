"""Dividing one table's rows among simulated sites."""

import numpy as np

from dksvd.base.errors import DksvdError

PARTITIONS = ("iid", "unbalanced", "dirichlet", "shards")


def partition(labels: np.ndarray, sites: int, scheme: str, seed: int) -> list[np.ndarray]:
    """Each site's row numbers.

    iid: equal random shares. unbalanced: the paper's, where half the sites hold 80% of the rows and
    class sizes vary. dirichlet: each class is shared out by a Dirichlet(0.5) draw. shards: rows are
    sorted by class and cut into two shards a site.
    """
    if not 1 <= sites <= len(labels):
        raise DksvdError(f"{len(labels):,} rows cannot be divided among {sites:,} sites")
    random = np.random.default_rng(seed)
    order, owner = random.permutation(len(labels)), np.empty(len(labels), int)
    if scheme == "iid":
        owner[order] = np.arange(len(labels)) % sites
    elif scheme == "shards":
        shards = np.array_split(order[np.argsort(labels[order], kind="stable")], 2 * sites)
        for shard, site in zip(shards, random.permutation(2 * sites) // 2, strict=True):
            owner[shard] = site
    else:
        for label in np.unique(labels):
            rows = order[labels[order] == label]
            edges = np.cumsum(_shares(scheme, sites, random)) * len(rows)
            owner[rows] = np.searchsorted(edges[:-1], np.arange(len(rows)) + 0.5)
        for site in np.flatnonzero(np.bincount(owner, minlength=sites) == 0):
            owner[np.argmax(owner == np.bincount(owner).argmax())] = site
    return [np.flatnonzero(owner == site) for site in range(sites)]


def _shares(scheme: str, sites: int, random: np.random.Generator) -> np.ndarray:
    if scheme == "dirichlet" or sites == 1:
        return random.dirichlet(np.full(sites, 0.5))
    large, small = (random.dirichlet(np.full(n, 4.0)) for n in (sites // 2, sites - sites // 2))
    return np.append(0.8 * large, 0.2 * small)

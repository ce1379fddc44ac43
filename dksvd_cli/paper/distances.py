"""Eq. 14: how far apart dictionaries are, as training goes on."""

from collections.abc import Iterator

import numpy as np

from dksvd.methods.dictionary.dksvd import StackedAtoms
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.simulation.federation import LocalFederation


def dictionaries(federation: LocalFederation) -> Iterator[np.ndarray]:
    """Train to the end, and yield every site's dictionary as (sites, atoms, values).

    That is D at the start and after each iteration of the warm-up, then D̂ after each of D-KSVD.
    """
    while not federation.first.finished:
        stage = federation.first.stage.name
        federation.step()
        states = [trainer.state for trainer in federation.trainers.values()]
        if stage in ("first atoms", "K-SVD"):
            yield np.stack([state[DictionaryClassifier].atoms for state in states])
        elif stage == "D-KSVD":
            yield np.stack([state[StackedAtoms].atoms for state in states])


def distance(sites: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Eq. 14 for each site. An atom and its negative are the same atom, so signs are aligned."""
    apart = [((sites - signed) ** 2).sum(axis=-1) for signed in (other, -other)]
    return np.minimum(*apart).mean(axis=-1)


def follow(cloud: LocalFederation, path: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Train, and give each site's distances from path and from the first site, by iteration."""
    steps = [
        (distance(sites, centralised), distance(sites[1:], sites[0]))
        for sites, centralised in zip(dictionaries(cloud), path, strict=True)
    ]
    far, apart = (np.transpose(series) for series in zip(*steps, strict=True))
    return far, apart

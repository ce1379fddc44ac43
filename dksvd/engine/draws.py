"""Chance that follows from a row's key, so that it is the same at whichever site holds the row."""

import numpy as np

from dksvd.sparse.compiling import kernel


def uniform(keys: np.ndarray, *salt: int) -> np.ndarray:
    """A number in [0, 1) for each key."""
    return _split_mix(keys, np.random.SeedSequence(salt).generate_state(1, np.uint64)[0])


@kernel
def _split_mix(keys: np.ndarray, salt: np.uint64) -> np.ndarray:
    """SplitMix64's finaliser. It is compiled because each step draws for every row."""
    draws = np.empty(len(keys))
    for row in range(len(keys)):
        mixed = keys[row] + salt
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        draws[row] = np.int64(mixed >> np.uint64(11)) * 2.0**-53
    return draws

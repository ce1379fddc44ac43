"""How the inner loops are compiled: once, by Numba, which caches them."""

import numpy as np
from numba import njit

_OPTIONS = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
kernel = njit(cache=True, **_OPTIONS)
inlined = njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
"""For a kernel's parts, which are cached within it."""


@kernel
def aligned(size: int) -> np.ndarray:
    """Float32 zeros that start on a cache line, so that no vector load straddles two."""
    spare = np.zeros(size + 16, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[skip : skip + size]

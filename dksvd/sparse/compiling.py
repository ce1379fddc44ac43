"""How Numba compiles the inner loops."""

from collections.abc import Callable
from os.path import expanduser
from typing import Any

import numpy as np
from numba import config, njit

_OPTIONS = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
inlined = njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
"""For a kernel's parts, which are cached within it."""


def kernel(function: Callable[..., Any]) -> Any:
    """Compiled on first use, and cached on disk for later processes.

    Numba compiles again only when the kernel's own file changes. So whoever changes an inlined
    part or a constant in another file must change the kernel's file too.
    """
    # For a user without a home, Numba would make and trust a folder "~" in the working directory.
    cache = bool(config.CACHE_DIR) or expanduser("~") != "~"  # noqa: PTH111 (Path's raises)
    try:
        return njit(cache=cache, **_OPTIONS)(function)
    except RuntimeError:  # Numba found no writable folder, so each process compiles for itself.
        return njit(**_OPTIONS)(function)


@kernel
def aligned(size: int) -> np.ndarray:
    """Float32 zeros that start on a cache line, so that no vector load straddles two."""
    spare = np.zeros(size + 16, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[skip : skip + size]

"""Spreading blocks of rows over threads.

BLAS runs on one thread inside each block. A block's products then stay in its core's cache, and
no result depends on how many threads there are.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

_blas_lock = threading.Lock()
_blas_limit = ExitStack()
_blas_users = 0


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def thread_count() -> int:
    """As many as BLAS would use, so OMP_NUM_THREADS and CPU affinity hold for us too."""
    return max((pool["num_threads"] for pool in _blas().info()), default=os.cpu_count() or 1)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), "dksvd")


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. The limit is process-wide, so the last user out restores it."""
    global _blas_users
    with _blas_lock:
        if _blas_users == 0 and thread_count() > 1:
            _blas_limit.enter_context(_blas().limit(limits=1))
        _blas_users += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_users -= 1
            if _blas_users == 0:
                _blas_limit.close()


def map_blocks(work: Callable[[slice], Result], rows: int, block: int) -> list[Result]:
    """work(slice) for each block of rows, in order. work must not call map_blocks."""
    blocks = [slice(start, min(start + block, rows)) for start in range(0, rows, block)]
    with serial_blas():
        if len(blocks) < 2 or thread_count() == 1:
            return [work(part) for part in blocks]
        return list(_pool().map(work, blocks))

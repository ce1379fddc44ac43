"""Spreading blocks of rows over threads.

BLAS runs on one thread inside each block. A block's products then stay in its core's cache, and
no result depends on how many threads there are.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

Result = TypeVar("Result")

_blas_lock = threading.Lock()
_blas_limits: list[int] = []  # the thread counts to restore
_blas_users = 0
_sharing = ContextVar("sharing", default=False)  # whether this thread shares a job with others


@cache
def _blas() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def thread_count() -> int:
    """As many as BLAS would use, so OMP_NUM_THREADS and CPU affinity hold for us too."""
    return max((library.num_threads for library in _blas()), default=os.cpu_count() or 1)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), "dksvd")


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _set_blas_threads(counts: list[int]) -> list[int]:
    """Set each library's thread count, and return the earlier counts."""
    before = [library.num_threads for library in _blas()]
    # threadpoolctl lets one thread control OpenBLAS and ignores the others. Our first user in and
    # last user out may be any two threads, so control is taken for each change and then given up.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, count in zip(_blas(), counts, strict=True):
        library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()
    return before


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. The limit is process-wide, so the last user out restores it."""
    global _blas_users
    with _blas_lock:
        if _blas_users == 0 and thread_count() > 1:
            _blas_limits[:] = _set_blas_threads([1] * len(_blas()))
        _blas_users += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_users -= 1
            if _blas_users == 0 and _blas_limits:
                _set_blas_threads(_blas_limits)


def map_blocks(work: Callable[[slice], Result], rows: int, block: int) -> list[Result]:
    """work(slice) for each block of rows, in order.

    The caller takes blocks too, so a short job is done before it would have woken another thread.
    If work calls map_blocks in turn, that call stays on its own thread, since the others are busy.
    """
    waiting, results = iter(range(0, rows, block)), {}
    count = 1 if _sharing.get() else min(thread_count(), -(-rows // block))

    def run_blocks() -> None:
        before = _sharing.set(_sharing.get() or count > 1)
        try:
            for start in waiting:
                results[start] = work(slice(start, min(start + block, rows)))
        finally:
            deque(waiting, 0)  # after a failure, leave nothing for the others
            _sharing.reset(before)

    with serial_blas():
        helpers = [_pool().submit(run_blocks) for _ in range(count - 1)]
        try:
            run_blocks()
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
    return [results[start] for start in sorted(results)]

"""Noticing that a call is stuck on the site's disk. gRPC would go on answering pings for it."""

import threading
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TypeVar

from dksvd.base.storage import stalled_file
from dksvd.wire.channels import PING_SECONDS, PING_TIMEOUT_SECONDS

STALL_SECONDS = PING_SECONDS + PING_TIMEOUT_SECONDS
"""A dead disk is noticed as soon as a frozen process is. Computing has no such limit."""
POLL_SECONDS = 0.5

Reply = TypeVar("Reply")


class Stalled(Exception):
    """Its text names a file of the site's folder, and may be sent to the caller."""


def require_responsive(folder: Path) -> None:
    if path := stalled_file(folder, STALL_SECONDS):
        raise Stalled(f"it has been stuck on {path.name} for over {STALL_SECONDS:g} s")


def watched(folder: Path, work: Callable[[], Iterable[Reply]]) -> Generator[Reply, None, None]:
    """Yields the work's replies, or raises Stalled once a file in the folder hangs.

    A blocked system call cannot be interrupted, so the work has a thread that can be left behind.
    """
    replies: SimpleQueue[Reply | Exception | None] = SimpleQueue()

    def run() -> None:
        try:
            for reply in work():
                replies.put(reply)
        except Exception as error:
            replies.put(error)
        replies.put(None)

    require_responsive(folder)  # or each retry would leave one more thread behind
    threading.Thread(target=run, daemon=True).start()
    while True:
        try:
            reply = replies.get(timeout=POLL_SECONDS)
        except Empty:
            require_responsive(folder)
            continue
        if isinstance(reply, Exception):
            raise reply
        if reply is None:
            return
        yield reply

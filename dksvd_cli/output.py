"""Results go to standard output; progress, notices and errors go to standard error."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from dksvd.report.text import printable

if TYPE_CHECKING:
    from dksvd.engine.progress import OnProgress, Progress

_MANY_EXCHANGES = 10_000


def say(notice: str) -> None:
    print(printable(notice), file=sys.stderr, flush=True)


def show(as_json: bool, fields: Mapping[str, object], lines: Sequence[str]) -> None:
    print(json.dumps(fields) if as_json else "\n".join(map(printable, lines)), flush=True)


def table_lines(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


@contextmanager
def progress_bar(title: str = "") -> Iterator["OnProgress"]:
    """A bar on a terminal; in a log, a line every few seconds."""
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.MofNCompleteColumn()
    console, logged, announced = Console(stderr=True), time.monotonic(), 0
    display = bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
    )
    task = display.add_task(title, total=None)

    def update(progress: "Progress") -> None:
        nonlocal logged, announced
        words = f"{title} {progress.stage}".strip()
        display.update(task, description=words, completed=progress.step, total=progress.steps)
        if progress.exchanges > max(_MANY_EXCHANGES, 2 * announced):
            announced = progress.exchanges
            say(
                f"This run needs about {announced:,} exchanges in sequence: "
                f"{announced * 0.025 / 60:,.0f} minutes of waiting at a round trip of 50 ms."
            )
        if not console.is_terminal and time.monotonic() > logged + 5:
            logged = time.monotonic()
            say(f"{words}: step {progress.step} of {progress.steps}")

    with display if console.is_terminal else nullcontext():
        yield update

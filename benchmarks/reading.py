"""Reading a table, beside pandas for CSV and pyarrow alone for Parquet."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from benchmarks.measuring import Rows, Setup
from dksvd.files.tables import read_table

SHAPES = [(2_000, 20), (500_000, 20), (500, 1_000), (10_000, 1_000)]
REPEATS = 5


def _frame(rows: int, width: int, mixed: bool) -> pd.DataFrame:
    """A mixed table has counts, measurements with gaps, categories and dates in equal shares."""
    random = np.random.default_rng(0)
    words = np.array(["never", "former", "current", "not asked"])
    kinds = [
        lambda: random.normal(50, 20, rows).round(2),
        lambda: random.integers(0, 256, rows),
        lambda: np.where(random.random(rows) < 0.1, np.nan, random.normal(0, 1, rows).round(4)),
        lambda: random.choice(words, rows),
        lambda: np.datetime64("2020-01-01") + random.integers(0, 1_000, rows),
    ][: 5 if mixed else 2]
    return pd.DataFrame({f"c{n}": kinds[n % len(kinds)]() for n in range(width)})


def _seconds(path: Path, *readers: Callable[[Path], object]) -> list[tuple[float, float]]:
    """Each reader's median time on the clock and on the processors. They take turns."""
    runs: list[list[tuple[float, float]]] = [[] for _ in readers]
    for _ in range(REPEATS):
        for own, reader in zip(runs, readers, strict=True):
            clock, processors = time.perf_counter(), time.process_time()
            reader(path)
            own.append((time.perf_counter() - clock, time.process_time() - processors))
    return [tuple(map(statistics.median, zip(*own, strict=True))) for own in runs]


def reading(_: Setup) -> Rows:
    yield "table", "CSV", "× pandas (processor time)", "Parquet", "× pyarrow (processor time)"
    with tempfile.TemporaryDirectory() as folder:
        text, parquet = Path(folder, "rows.csv"), Path(folder, "rows.parquet")
        for mixed in False, True:
            for rows, width in SHAPES:
                frame = _frame(rows, width, mixed)
                frame.to_csv(text, index=False)
                frame.to_parquet(parquet)
                cells = [f"{rows:,} × {width:,}, {'mixed' if mixed else 'numbers'}"]
                for path, peer in (text, pd.read_csv), (parquet, pq.read_table):
                    ours, theirs = _seconds(path, read_table, peer)
                    cells.append(f"{1000 * ours[0]:,.0f} ms")
                    cells.append(f"{ours[0] / theirs[0]:.1f} ({ours[1] / theirs[1]:.1f})")
                yield cells

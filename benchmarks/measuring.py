"""What all benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.datasets import Split
from dksvd.data.table import table_from_arrays
from dksvd.engine.job import Job
from dksvd.pipeline.model import Model
from dksvd_cli.cluster import local_daemons
from dksvd_cli.site_files import divide

Result = TypeVar("Result")
Rows = Iterator[Sequence[object]]
"""A table: the header, then the rows."""

PAPER_JOB = {"method": "dksvd", "atoms": 500, "sparsity": 10, "warmup": 10, "iterations": 50}


@dataclass(frozen=True)
class Setup:
    data: Path
    flower_python: str
    xgboost_python: str


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def median_seconds(*works: Callable[[], object], repeats: int = 5) -> list[float]:
    """The rivals take turns, so that a slow spell of the machine falls on all of them."""

    def turn(work: Callable[[], object]) -> float:
        if len(works) > 1:
            time.sleep(0.05)  # a rival's threads spin for a while after it returns
        return timed(work)[0]

    times = [[turn(work) for work in works] for _ in range(repeats + 1)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def error(model: Any, data: Split) -> float:
    return float((model.predict(data.x_test) != data.y_test).mean())


@contextmanager
def daemons(data: Split, count: int = 10, scheme: str = "iid") -> Iterator[Callable[..., Model]]:
    """Real daemons over TLS, and a function that trains on them. They hold no test-file row."""
    table = table_from_arrays(data.x_train, data.y_train)
    with local_daemons(divide(table, None, Job(), count, scheme)) as cluster:
        yield cluster.train


def seconds(model: Model) -> float:
    assert model.run is not None
    return model.run.train_seconds

"""Start-up, scale, slow links and faults: the command and the daemons as operators meet them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from benchmarks import datasets
from benchmarks.daemons import COMMAND, Federation, ProcessFederation, deal, dksvd
from benchmarks.faults import fault_table
from benchmarks.measuring import (
    PAPER_JOB,
    Rows,
    Setup,
    daemons,
    error,
    median_seconds,
    seconds,
    timed,
)
from benchmarks.relays import Relays
from dksvd.methods import make_job
from dksvd.simulation.federation import LocalFederation

# A child's peak starts from its parent's, so a small process stands between.
_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""

_TABLE_ROWS = 600, 30_000, 1_000_000
_TABLE_COMMANDS = {
    "`fit`": "fit {at}.parquet --label outcome --out {at}.dksvd",
    "`simulate`, 3 daemons": "simulate {at}.parquet --label outcome --out {at}.dksvd",
    "`predict`": "predict {at}.dksvd {at}.parquet --out {at}.csv",
    "`predict --explain`": "predict {at}.dksvd {at}.parquet --explain --out {at}.csv",
    "`evaluate`": "evaluate {at}.dksvd {at}.parquet",
    "`describe`": "describe {at}.parquet --label outcome --out {at}-cohort.html",
    "`report`": "report {at}.dksvd --out {at}.html",
}


def _digits() -> tuple[np.ndarray, np.ndarray]:
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order].astype(np.float32), y[order]


def _command(*words: str) -> tuple[str, str]:
    """Wall time, and the peak memory of the largest process."""
    line = [sys.executable, "-c", _PEAK, *COMMAND, *words]
    wall, kilobytes = timed(lambda: int(subprocess.check_output(line)))
    return f"{wall:.1f} s", f"{kilobytes / 1024:,.0f} MiB"


def start_up(_: Setup) -> Rows:
    yield "start-up", "time"
    yield "`dksvd --help`", f"{median_seconds(lambda: dksvd('--help'))[0]:.2f} s"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        Federation(folder, deal(*_digits(), 1))
        np.savez(folder / "rows.npz", x=_digits()[0], y=_digits()[1])

        def until_serving() -> None:
            words = "serve", f"{name}/s0", "--data", f"{name}/rows.npz"
            with subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE) as daemon:
                assert daemon.stderr and json.loads(daemon.stderr.readline())["event"] == "serving"
                daemon.kill()

        yield "`dksvd serve`, until it serves", f"{median_seconds(until_serving)[0]:.2f} s"
        yield "`dksvd demo`", _command("demo")[0]
        cold = os.environ | {"NUMBA_CACHE_DIR": f"{name}/cache"}
        first = timed(lambda: dksvd("demo", env=cold, check=True))[0]
        yield "`dksvd demo`, compiling the kernels first", f"{first:.1f} s"


def sizes(_: Setup) -> Rows:
    yield "rows × features, classes", "float32 data", "command", "time", "peak memory"
    cases = [(200, 10, 2), (200, 5000, 2), (20_000, 64, 100), (20_000, 64, 1000)]
    cases += [(100_000, 256, 10), (10**6, 256, 10)]
    with tempfile.TemporaryDirectory() as name:
        data, model = f"{name}/rows.npz", f"{name}/model"
        for rows, features, classes in cases:
            random = np.random.default_rng(0)
            x, y = random.standard_normal((rows, features), np.float32), np.arange(rows) % classes
            x[np.arange(rows), y % features] += 4
            np.savez(data, x=x, y=y)
            case = f"{rows:,} × {features:,}, {classes}", f"{x.nbytes / 2**20:,.0f} MiB"
            yield *case, "`fit`", *_command("fit", data, "--out", model)
            yield "", "", "`predict`", *_command("predict", model, data, "--out", f"{name}/p.csv")
            if rows < 10**6:
                yield "", "", "`simulate`, 3 daemons", *_command("simulate", data, "--out", model)


def _patients(rows: int) -> pd.DataFrame:
    """Fourteen measurements, some with gaps or long tails, four categories and an outcome."""
    random = np.random.default_rng(0)
    x, kinds = random.standard_normal((14, rows)), random.zipf(1.5, (4, rows))
    kinds %= np.array([2, 5, 12, 60])[:, None]
    log_odds = x[0] * kinds[0] + np.sin(2 * x[1]) + x[2] * (x[3] > 0) + (kinds[2] == 3) - 1
    x[::2] = np.exp(x[::2])
    x[:3][random.random((3, rows)) < 0.2] = np.nan
    columns = {f"lab{n}": own.round(2) for n, own in enumerate(x)}
    columns |= {f"kind{n}": np.char.add("v", own.astype(str)) for n, own in enumerate(kinds)}
    return pd.DataFrame(columns | {"outcome": random.logistic(size=rows) < log_odds})


def table_sizes(_: Setup) -> Rows:
    yield "command", *(f"{rows:,} rows" for rows in _TABLE_ROWS)
    with tempfile.TemporaryDirectory() as name:
        for rows in _TABLE_ROWS:
            _patients(rows).to_parquet(f"{name}/{rows}.parquet")
        for title, line in _TABLE_COMMANDS.items():
            words = [
                [word.format(at=f"{name}/{rows}") for word in line.split()] for rows in _TABLE_ROWS
            ]
            yield title, *(", ".join(_command(*own)) for own in words)


def federations(_: Setup) -> Rows:
    x, y = _digits()
    data = datasets.Split(x[:1400], y[:1400], x[1400:], y[1400:])
    yield "scikit-learn's digits", "training", "test error", "exchanges"
    gossip = {"consensus": "gossip", "topology": "ring"}
    per_atom = {"method": "ksvd", "schedule": "per-atom", "protection": "none", "iterations": 10}
    models = {}
    with daemons(data, 4) as run:
        models["4 daemons"] = run()
        models["4 daemons, gossip on a ring"] = run(**gossip)
        models["4 daemons, `ksvd` per atom, 10 iterations"] = run(**per_atom)
    with daemons(data, 50) as run:
        models["50 daemons"] = run()
    for count in 50, 200:
        tables = deal(data.x_train, data.y_train, count)
        models[f"{count} sites in one process"] = LocalFederation(tables, make_job()).run()
    for name, model in models.items():
        assert model.run is not None
        yield name, f"{seconds(model):.1f} s", f"{error(model, data):.2%}", f"{model.run.rounds:,}"


def latency(setup: Setup) -> Rows:
    data = datasets.paper(setup.data)
    tables = deal(data.x_train, data.y_train, 10)
    yield "the paper's job on ten daemons", "`train`, start to end"
    with tempfile.TemporaryDirectory() as name, ProcessFederation(Path(name), tables) as sites:
        sites.train(**PAPER_JOB | {"warmup": 0, "iterations": 0})
        yield "on loopback", f"{timed(lambda: sites.train(**PAPER_JOB))[0]:.1f} s"
        Relays(sites, round_trip=0.05)
        yield (
            "50 ms round trip on every link",
            f"{timed(lambda: sites.train(**PAPER_JOB))[0]:.1f} s",
        )


def faults(_: Setup) -> Rows:
    return fault_table(count=300, seed=0)

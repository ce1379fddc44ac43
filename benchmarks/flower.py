"""Ten daemons beside ten Flower clients, on the same shares of MNIST-256 and the same hosts."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.daemons import COMMAND, dksvd
from benchmarks.measuring import Rows, Setup, error
from benchmarks.network import Network, network
from dksvd import load_model
from dksvd.data.partition import partition

_SITES = [f"s{number}" for number in range(10)]
_SERVER, _RELAY = "coordinator", "relay"  # Flower's server runs on the coordinator's host
_PORT, _FLOWER_PORT, _SEEDS, _RELAY_MEGABITS = 7000, 8000, 3, 1000
_QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Case:
    name: str
    megabits: int | None  # each host's link; None for no limit
    round_trip: float = 0.0
    scheme: str = "iid"
    relayed: bool = False  # whether we also run with every link through `dksvd relay`


@dataclass(frozen=True)
class Run:
    seconds: float
    error: float
    exchanges: int
    busiest: int  # the bytes that the busiest host sent


def flower(setup: Setup) -> Rows:
    slow = Case("100 Mbit/s", 100, relayed=True)
    return _compare(setup, slow, Case("100 Mbit/s, 50 ms round trip", 100, 0.05))


def flower_unlimited(setup: Setup) -> Rows:
    shards = Case("no limit, two label shards a site", None, scheme="shards")
    return _compare(setup, Case("no limit", None), shards)


def _compare(setup: Setup, *cases: Case) -> Rows:
    data = datasets.mnist256(setup.data)
    yield "links", "system", "time", "test error", "exchanges", "busiest host", "Flower / ours"
    for case in cases:
        links = dict.fromkeys([_SERVER, *_SITES], case.megabits) | {_RELAY: _RELAY_MEGABITS}
        with tempfile.TemporaryDirectory() as name, network(links, case.round_trip) as hosts:
            folder = Path(name)
            np.savez(folder / "test.npz", x=data.x_test, y=data.y_test)
            for site, rows in zip(_SITES, partition(data.y_train, 10, case.scheme, 0), strict=True):
                np.savez(folder / f"{site}.npz", x=data.x_train[rows], y=data.y_train[rows])

            ours = _typical(list(_train(hosts, folder, data, relayed=False)))
            rounds = _fedavg(setup, hosts, folder, case)
            goal = max(ours.error, min(run.error for run in rounds))
            theirs = next(run for run in rounds if run.error <= goal)
            reached = "our error" if theirs.error <= ours.error else "its best"
            yield case.name, f"Flower, to {reached}", *_cells(theirs), ""
            yield "", "ours", *_cells(ours), f"{theirs.seconds / ours.seconds:.1f}×"
            if case.relayed:
                ours = _typical(list(_train(hosts, folder, data, relayed=True)))
                # No ratio is given, because Flower's server has a slower link than the relay.
                yield "", "ours, all through a relay at 1 Gbit/s", *_cells(ours), ""


def _train(hosts: Network, folder: Path, data: datasets.Split, relayed: bool) -> Iterator[Run]:
    """A run with default settings for each seed, by the commands that users type."""
    root, out = folder / ("relayed" if relayed else "direct"), folder / "model.dksvd"
    options = {"env": os.environ | _ONE_THREAD, "stderr": subprocess.DEVNULL}
    members = [f"{site}={hosts.addresses[site]}:{_PORT}" for site in _SITES]
    if relayed:
        members = [*_SITES, "--relay", f"{hosts.addresses[_RELAY]}:{_PORT}"]
    dksvd("provision", "--out", root, "--site", *members, check=True)
    serving = [hosts.start(_RELAY, *COMMAND, "relay", root / _RELAY, **options)] if relayed else []
    for site in _SITES:
        serve = "serve", root / site, "--data", folder / f"{site}.npz", "--no-compare"
        serving.append(hosts.start(site, *COMMAND, *serve, **options))
    for seed in range(_SEEDS):
        before = {host: hosts.sent_bytes(host) for host in (_SERVER, _RELAY, *_SITES)}
        train = "train", root / _SERVER, "--out", out, "--seed", seed
        training = hosts.start(
            _SERVER, *COMMAND, *train, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        said = training.communicate(timeout=900)[0].decode()
        if training.returncode:
            raise SystemExit(said)
        busiest = max(hosts.sent_bytes(host) - sent for host, sent in before.items())
        model = load_model(out)
        assert model.run is not None
        yield Run(model.run.train_seconds, error(model, data), model.run.rounds, busiest)
    for process in serving:
        process.kill()
        process.wait()


def _fedavg(setup: Setup, hosts: Network, folder: Path, case: Case) -> list[Run]:
    """The run so far, after each round."""
    script, address = Path(__file__).with_name("flower_peer.py"), hosts.addresses[_SERVER]
    setting = "slow links" if case.megabits else case.scheme
    peer = setup.flower_python, "-P", script, setting, f"{address}:{_FLOWER_PORT}"
    options = {
        "env": os.environ | _QUIET | _ONE_THREAD | {"FLWR_HOME": str(folder)},
        "stderr": subprocess.DEVNULL,
    }
    server = hosts.start(_SERVER, *peer, folder / "test.npz", stdout=subprocess.PIPE, **options)
    while f":{_FLOWER_PORT}" not in hosts.run(_SERVER, "ss --listening --tcp --numeric"):
        if server.poll() is not None:
            raise SystemExit(f"{setup.flower_python} cannot run Flower: see --flower-python")
        time.sleep(0.2)
    for seed, site in enumerate(_SITES):
        hosts.start(site, *peer, folder / f"{site}.npz", seed, **options)
    return [Run(**json.loads(line)) for line in server.communicate(timeout=900)[0].splitlines()]


def _typical(runs: list[Run]) -> Run:
    return Run(
        statistics.median(run.seconds for run in runs),
        statistics.mean(run.error for run in runs),
        max(run.exchanges for run in runs),
        max(run.busiest for run in runs),
    )


def _cells(run: Run) -> tuple[object, ...]:
    return f"{run.seconds:.1f} s", f"{run.error:.2%}", run.exchanges, f"{run.busiest / 1e6:,.0f} MB"

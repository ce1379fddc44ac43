"""Ten daemons beside ten Flower clients, on the same shares of MNIST-256."""

import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.measuring import Rows, Setup, daemons, error, seconds
from dksvd.data.partition import partition

_GOAL = 0.02
_QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _fedavg(setup: Setup, data: datasets.Split, scheme: str) -> list[dict[str, float]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        np.savez(f"{folder}/test.npz", x=data.x_test / np.float32(255), y=data.y_test)
        for client, rows in enumerate(partition(data.y_train, 10, scheme, seed=0)):
            x, y = data.x_train[rows] / np.float32(255), data.y_train[rows]
            np.savez(f"{folder}/{client}.npz", x=x, y=y)

        def start(*client: str) -> subprocess.Popen[bytes]:
            script = str(Path(__file__).with_name("flower_peer.py"))
            process = subprocess.Popen(
                [setup.flower_python, "-P", script, folder, str(port), *client],
                env=os.environ | _QUIET | {"FLWR_HOME": folder, "PARTITION": scheme},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            running.enter_context(process)
            running.callback(process.kill)
            return process

        server = start()
        while not _listening(port):
            if server.poll() is not None:
                raise SystemExit(f"{setup.flower_python} cannot run Flower: see --flower-python")
            time.sleep(0.2)
        for client in range(10):
            start(str(client))
        return [json.loads(line) for line in server.communicate(timeout=1800)[0].splitlines()]


def _cells(run: dict[str, float]) -> tuple[str, ...]:
    return f"{run['seconds']:.1f} s", f"{run['error']:.2%}", f"{run['bytes'] / 1e6:,.0f} MB"


def flower(setup: Setup) -> Rows:
    data = datasets.mnist256(setup.data)
    yield "MNIST-256, ten sites", "system", "run", "time", "test error", "sent"
    for scheme, name in ("iid", "even shares"), ("shards", "two label shards a site"):
        rounds = _fedavg(setup, data, scheme)
        for number, run in enumerate(rounds, 1):
            if run["error"] <= _GOAL:
                yield name, "Flower", f"first at 2.0%: round {number}", *_cells(run)
                break
        best = min(rounds, key=lambda run: run["error"])
        yield name, "Flower", f"best of {len(rounds)} rounds", *_cells(best)

        with daemons(data, scheme=scheme) as train:

            def ours(**settings: int) -> dict[str, float]:
                model = train(**settings)
                sent = model.run.bytes_sent if model.run else 0
                return {"seconds": seconds(model), "error": error(model, data), "bytes": sent}

            for iterations in 10, 15, 20, 30, 45:
                if (run := ours(warmup=3, iterations=iterations))["error"] <= _GOAL:
                    yield (
                        name,
                        "ours",
                        f"first at 2.0%: `--warmup 3 --iterations {iterations}`",
                        *_cells(run),
                    )
                    break
            yield name, "ours", "defaults", *_cells(ours())

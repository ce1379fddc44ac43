"""Four daemons beside XGBoost's own federated mode, on the same shares of adult and hosts."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.daemons import COMMAND, dksvd
from benchmarks.measuring import Rows, Setup
from benchmarks.mixed import SITES, Fold, folds
from benchmarks.network import Network, network
from dksvd import load_model

_SITES, _SERVER = [f"s{number}" for number in range(SITES)], "coordinator"
_PORT, _PEER_PORT, _RUNS, _MAX_SECONDS = 7000, 8000, 2, 300
_LINKS = {"no limit": (None, 0.0), "100 Mbit/s, 50 ms round trip": (100, 0.05)}
_OPTIONS = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "stderr": subprocess.DEVNULL}


def federated_xgboost(setup: Setup) -> Rows:
    fold = next(folds("adult", setup.data))
    peer = setup.xgboost_python, "-P", Path(__file__).with_name("xgboost_peer.py")
    yield "links", "ours", "AUROC", "exchanges", "XGBoost", "AUROC", "its trees", "XGBoost / ours"
    with tempfile.TemporaryDirectory() as name:
        _write_shares(folder := Path(name), fold)
        tuned = ""
        for links, (megabits, round_trip) in _LINKS.items():
            with network(dict.fromkeys([_SERVER, *_SITES], megabits), round_trip) as hosts:
                ours, auroc, exchanges = _ours(hosts, folder, fold)
                tuning = map(str, [*peer, "tune", SITES, folder, auroc])
                tuned = tuned or subprocess.check_output([*tuning], text=True)
                theirs = min(_theirs(hosts, peer, folder, tuned, run) for run in range(_RUNS))
            their_auroc = roc_auc_score(fold.y_test, np.load(folder / "risks.npy"))
            trees, settings = json.loads(tuned)
            yield (
                *(links, f"{ours:.1f} s", f"{auroc:.4f}", exchanges),
                *(f"{theirs:.1f} s", f"{their_auroc:.4f}"),
                *(f"{trees} of depth {settings['max_depth']}", f"{theirs / ours:.1f}×"),
            )


def _write_shares(folder: Path, fold: Fold) -> None:
    """XGBoost needs the sites to have agreed on a number for each category beforehand."""
    x = pd.concat([fold.x_train, fold.x_test])
    texts = x.columns.difference(x.select_dtypes("number").columns)
    codes = x.assign(**{name: pd.factorize(x[name], use_na_sentinel=False)[0] for name in texts})
    train, test = np.split(codes.to_numpy(float), [len(fold.x_train)])
    kinds = np.where(x.columns.isin(texts), "c", "q")
    np.savez(folder / "test.npz", x=test, y=fold.y_test, kinds=kinds)
    for at, site in enumerate(_SITES):
        labels = fold.y_train[at::SITES]
        np.savez(folder / f"{site}.npz", x=train[at::SITES], y=labels, kinds=kinds)
        fold.x_train[at::SITES].assign(y=labels).to_csv(folder / f"{site}.csv", index=False)


def _ours(hosts: Network, folder: Path, fold: Fold) -> tuple[float, float, int]:
    """The least time, the mean AUROC and the most exchanges of runs with default settings."""
    root, runs = Path(tempfile.mkdtemp(dir=folder)) / "members", []
    members = [f"{site}={hosts.addresses[site]}:{_PORT}" for site in _SITES]
    dksvd("provision", "--out", root, "--site", *members, check=True)
    for site in _SITES:
        serve = "serve", root / site, "--data", folder / f"{site}.csv", "--no-compare"
        hosts.start(site, *COMMAND, *serve, **_OPTIONS)
    for seed in range(_RUNS):
        out = root / f"{seed}.dksvd"
        train = "train", root / _SERVER, "--label", "y", "--out", out, "--seed", seed
        hosts.start(_SERVER, *COMMAND, *train, stdout=subprocess.DEVNULL).wait(_MAX_SECONDS)
        model = load_model(out)
        assert model.run is not None
        auroc = roc_auc_score(fold.y_test, model.predict_proba(fold.x_test)[:, 1])
        runs.append((model.run.train_seconds, auroc, model.run.rounds))
    seconds, aurocs, exchanges = zip(*runs, strict=True)
    return min(seconds), statistics.mean(aurocs), max(exchanges)


def _theirs(hosts: Network, peer: tuple[object, ...], folder: Path, tuned: str, run: int) -> float:
    """The seconds that training takes, without TLS and after all workers have loaded their rows."""
    port, options = _PEER_PORT + run, _OPTIONS | {"stdout": subprocess.PIPE}
    server = hosts.start(_SERVER, *peer, "serve", SITES, port, **options)
    while f":{port}" not in hosts.run(_SERVER, "ss --listening --tcp --numeric"):
        if server.poll() is not None:
            raise SystemExit(f"{peer[0]} has no federated XGBoost: see --xgboost-python")
        time.sleep(0.2)
    address = f"{hosts.addresses[_SERVER]}:{port}"
    workers = [
        hosts.start(site, *peer, "work", SITES, folder, rank, address, tuned, **options)
        for rank, site in enumerate(_SITES)
    ]
    said = workers[0].communicate(timeout=_MAX_SECONDS)[0]
    return float(json.loads(said.splitlines()[-1])["seconds"])

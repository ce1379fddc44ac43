"""XGBoost's own federated mode. It runs in a Python that has xgboost, and uses nothing of ours."""

import json
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import xgboost as xgb
from xgboost.federated import run_federated_server

_RATES, _DEPTHS, _MAX_TREES = (0.2, 0.35, 0.5), (3, 4, 6), 150


def _matrix(*paths):
    files = [np.load(path) for path in paths]
    x, y = (np.concatenate([file[name] for file in files]) for name in "xy")
    return xgb.DMatrix(x, y, feature_types=files[0]["kinds"].tolist(), enable_categorical=True)


def _quickest_settings(folder, sites, goal):
    """Those that reach the goal in the fewest levels, each of which is a sum; or else the best.

    They are chosen on the pooled rows and by the test rows, which only flatters XGBoost.
    """
    pooled = _matrix(*(folder / f"s{site}.npz" for site in range(sites)))
    test, found = [(_matrix(folder / "test.npz"), "test")], []
    for rate, depth in product(_RATES, _DEPTHS):
        settings = {"objective": "binary:logistic", "eta": rate, "max_depth": depth, "nthread": 1}
        log, scored = {}, settings | {"eval_metric": "auc"}
        xgb.train(scored, pooled, _MAX_TREES, evals=test, evals_result=log, verbose_eval=False)
        reached = np.minimum(log["test"]["auc"], goal)
        trees = 1 + int(reached.argmax())
        found.append((-reached.max(), trees * (depth + 1), trees, settings))
    return min(found, key=lambda own: own[:2])[2:]


def _worker(rank, address, sites, folder, trees, settings):
    context = xgb.collective.CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=address,
        federated_world_size=sites,
        federated_rank=rank,
    )
    with context:
        rows = _matrix(folder / f"s{rank}.npz")
        xgb.collective.allreduce(np.zeros(1), xgb.collective.Op.SUM)  # all have started
        began = time.perf_counter()
        model = xgb.train(settings, rows, trees)
        seconds = time.perf_counter() - began
    if not rank:
        np.save(folder / "risks.npy", model.predict(_matrix(folder / "test.npz")))
        print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["tune", sites, folder, goal]:
            print(json.dumps(_quickest_settings(Path(folder), int(sites), float(goal))))
        case ["serve", sites, port]:
            run_federated_server(int(sites), int(port))
        case ["work", sites, folder, rank, address, tuned]:
            _worker(int(rank), address, int(sites), Path(folder), *json.loads(tuned))

"""FedAvg with a 200-200 MLP on Flower: a server and a process for each client, on loopback.

A script of its own, since Flower pins other versions: flower_peer.py FOLDER PORT [CLIENT]
FOLDER holds test.npz and the clients' 0.npz, 1.npz, ... The server prints a JSON line a round.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import flwr
import numpy as np
from sklearn.neural_network import MLPClassifier

CLIENTS = 10
# The best of three settings for each, on held-out training rows. Adam drifts on skewed clients.
SETTINGS = {
    "iid": (60, {"solver": "adam", "learning_rate_init": 0.003}),
    "shards": (100, {"solver": "sgd", "learning_rate_init": 0.03, "momentum": 0.9}),
}
ROUNDS, OPTIMISER = SETTINGS[os.environ.get("PARTITION", "iid")]


def network(x: np.ndarray, y: np.ndarray, seed: int) -> MLPClassifier:
    fresh = MLPClassifier((200, 200), batch_size=128, random_state=seed, **OPTIMISER)
    return fresh.partial_fit(x[:128], y[:128], classes=np.arange(10))


def weights(model: MLPClassifier) -> list[np.ndarray]:
    return [*model.coefs_, *model.intercepts_]


def assign(model: MLPClassifier, arrays: list[np.ndarray]) -> MLPClassifier:
    for own, given in zip(weights(model), arrays, strict=True):
        own[...] = given
    return model


class Client(flwr.client.NumPyClient):
    def __init__(self, x: np.ndarray, y: np.ndarray, seed: int) -> None:
        self.x, self.y, self.model = x, y, network(x, y, seed)

    def fit(self, parameters: list[np.ndarray], config: Any) -> tuple[Any, int, dict[str, Any]]:
        return weights(assign(self.model, parameters).partial_fit(self.x, self.y)), len(self.x), {}


def serve(x: np.ndarray, y: np.ndarray, address: str) -> None:
    model, clients = network(x, y, 0), flwr.server.SimpleClientManager()
    elapsed, since = 0.0, 0.0

    def score(round_: int, arrays: list[np.ndarray], config: Any) -> None:
        """Neither start-up nor this scoring counts as training time."""
        nonlocal elapsed, since
        if round_:
            elapsed += time.perf_counter() - since
            sent = 2 * CLIENTS * round_ * sum(array.nbytes for array in arrays)
            wrong = 1 - assign(model, arrays).score(x, y)
            print(json.dumps({"seconds": elapsed, "error": wrong, "bytes": sent}), flush=True)
        clients.wait_for(CLIENTS)
        since = time.perf_counter()

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        evaluate_fn=score,
        initial_parameters=flwr.common.ndarrays_to_parameters(weights(model)),
    )
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=ROUNDS),
        strategy=strategy,
        client_manager=clients,
    )


if __name__ == "__main__":
    folder, port, *client = sys.argv[1:]
    rows = np.load(Path(folder) / f"{client[0] if client else 'test'}.npz")
    if client:
        own = Client(rows["x"], rows["y"], int(client[0])).to_client()
        flwr.client.start_client(server_address=f"127.0.0.1:{port}", client=own, insecure=True)
    else:
        serve(rows["x"], rows["y"], f"127.0.0.1:{port}")

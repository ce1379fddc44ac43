"""FedAvg with a 200-200 MLP on Flower: the server, or with a seed one of the clients.

A script of its own, since Flower pins other versions: flower_peer.py SETTING HOST:PORT ROWS [SEED]
ROWS is an .npz file of a client's rows, or of the test rows. The server prints a JSON line a round.
"""

import json
import sys
import time
from typing import Any

import flwr
import numpy as np
from sklearn.neural_network import MLPClassifier

CLIENTS = 10
# Rounds, epochs a round and the optimiser: the best of three for each, on held-out training rows.
# Adam drifts on skewed clients. On slow links it pays to do more work between the rounds.
SETTINGS = {
    "iid": (60, 1, {"solver": "adam", "learning_rate_init": 0.003}),
    "slow links": (30, 3, {"solver": "adam", "learning_rate_init": 0.003}),
    "shards": (100, 1, {"solver": "sgd", "learning_rate_init": 0.03, "momentum": 0.9}),
}
ROUNDS, EPOCHS, OPTIMISER = SETTINGS[sys.argv[1]]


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
        assign(self.model, parameters)
        for _ in range(EPOCHS):
            self.model.partial_fit(self.x, self.y)
        return weights(self.model), len(self.x), {}


def serve(x: np.ndarray, y: np.ndarray, address: str) -> None:
    model, clients = network(x, y, 0), flwr.server.SimpleClientManager()
    elapsed, since = 0.0, 0.0

    def score(round_: int, arrays: list[np.ndarray], config: Any) -> None:
        """Neither start-up nor this scoring counts as training time."""
        nonlocal elapsed, since
        if round_:
            elapsed += time.perf_counter() - since
            sent = CLIENTS * round_ * sum(array.nbytes for array in arrays)
            wrong = 1 - assign(model, arrays).score(x, y)
            run = {"seconds": elapsed, "error": wrong, "exchanges": 2 * round_, "busiest": sent}
            print(json.dumps(run), flush=True)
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
    address, file, *seed = sys.argv[2:]
    rows = np.load(file)
    x, y = rows["x"] / np.float32(255), rows["y"]
    if seed:
        own = Client(x, y, int(seed[0])).to_client()
        flwr.client.start_client(server_address=address, client=own, insecure=True)
    else:
        serve(x, y, address)

"""scikit-learn on Flower's older API: python examples/flower/sklearn_older_api.py [--unprotected]

Two of its seven nodes collude. The strategy's override, which saves each round's model, runs as it did before.
"""

import sys
import warnings

import numpy as np
from flwr.client import Client, ClientApp, NumPyClient
from flwr.common import Context, FitRes, Metrics, NDArrays, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg
from flwr.simulation import run_simulation
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import hedgerow

NODES, HELD_OUT = 7, 300
pixels, labels = load_digits(return_X_y=True)
pixels = pixels.astype(np.float32) / 16


def model_with(parameters: NDArrays) -> LogisticRegression:
    model = LogisticRegression(max_iter=5, warm_start=True)
    model.classes_, (model.coef_, model.intercept_) = np.arange(10), parameters
    return model


class DigitsClient(NumPyClient):
    def __init__(self, partition: int) -> None:
        self.own = slice(HELD_OUT + partition, None, NODES)

    def fit(self, parameters: NDArrays, config: Metrics) -> tuple[NDArrays, int, Metrics]:
        with warnings.catch_warnings(action="ignore"):  # Five iterations do not converge.
            model = model_with(parameters).fit(pixels[self.own], labels[self.own])
        return [model.coef_, model.intercept_], len(labels[self.own]), {}


class SaveModel(FedAvg):
    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list
    ) -> tuple[Parameters | None, Metrics]:
        parameters, metrics = super().aggregate_fit(server_round, results, failures)
        if parameters is not None:
            np.savez("digits-model.npz", *parameters_to_ndarrays(parameters))
        return parameters, metrics


def evaluate(server_round: int, parameters: NDArrays, config: Metrics) -> tuple[float, Metrics]:
    model, held_out = model_with(parameters), (pixels[:HELD_OUT], labels[:HELD_OUT])
    print(f"round {server_round}: accuracy {model.score(*held_out):.3f}")
    return log_loss(held_out[1], model.predict_proba(held_out[0])), {}


def client_fn(context: Context) -> Client:
    return DigitsClient(int(context.node_config["partition-id"])).to_client()


def server_fn(context: Context) -> ServerAppComponents:
    strategy = SaveModel(
        fraction_evaluate=0.0,
        min_fit_clients=NODES,
        min_available_clients=NODES,
        evaluate_fn=evaluate,
        initial_parameters=ndarrays_to_parameters([np.zeros((10, 64)), np.zeros(10)]),
    )
    if "--unprotected" not in sys.argv:
        strategy = hedgerow.protect(strategy, "multi-krum", f=2)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=4))


if __name__ == "__main__":
    # For rehearsal only: attackers, who shift each weight by many times its spread between them.
    client = ClientApp(client_fn=hedgerow.attacked(client_fn, "alie:z=200", nodes=[0, 1]))
    run_simulation(ServerApp(server_fn=server_fn), client, num_supernodes=NODES)

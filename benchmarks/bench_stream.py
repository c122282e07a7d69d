"""A `grpc` round beside Flower's own FedAvg, server and client on the same stream, with the same training code."""

import socket
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import flwr.client
import flwr.common
import flwr.server
import numpy as np
import torch
from measuring import ms, ratio, table

from hedgerow.client.participant import Participant
from hedgerow.common import protocol
from hedgerow.common.processes import start_child, stop_children
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import read_source
from hedgerow.tasks import MNIST

LAPS = 2
CONFIG = Config.of(
    read_source("paper-mnist-fedsgd") | {"strategy": "mean", "engine": "grpc", "device": "cpu", "rounds": 60}
)
MODEL = {key: value.numpy() for key, value in MNIST().model().state_dict().items()}


class FlowerClient(flwr.client.NumPyClient):
    def __init__(self, client: int) -> None:
        self.participant = Participant(client, torch.device("cpu"))

    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        reply = self.participant.handle(protocol.TRAIN, dict(zip(MODEL, parameters, strict=True)), config)
        return [old + 0.1 * step for old, step in zip(parameters, reply.arrays.values(), strict=True)], 1, {}


def flower_client(client: int, address: str) -> None:
    flwr.client.start_client(server_address=address, client=FlowerClient(client).to_client(), insecure=True)


def flower_times() -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    starts, children = [], []

    def round_config(number: int) -> dict:
        # Flower's clients exit unless the server is listening already, as it is by now.
        if number == 1:
            children.extend(start_child(flower_client, client, address) for client in range(CONFIG.clients))
        starts.append(time.perf_counter())
        settings = {protocol.PROTOCOL: protocol.VERSION, protocol.SETTINGS: CONFIG.training.model_dump_json()}
        return settings | {protocol.ROUND: number, protocol.LEARNING_RATE: 0.1}

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=CONFIG.clients,
        min_available_clients=CONFIG.clients,
        on_fit_config_fn=round_config,
        initial_parameters=flwr.common.ndarrays_to_parameters(list(MODEL.values())),
    )
    try:
        flwr.server.start_server(
            server_address=address, config=flwr.server.ServerConfig(CONFIG.rounds), strategy=strategy
        )
    finally:
        stop_children(children)
    return starts


def our_times() -> list[float]:
    ends: list[float] = []
    with TemporaryDirectory() as folder:
        run_experiment(CONFIG, Path(folder), on_round=lambda record: ends.append(time.perf_counter()))
    return ends


def main(device: str) -> None:
    gaps = {our_times: [], flower_times: []}
    for _ in range(LAPS):
        for contender, seconds in gaps.items():
            seconds += [later - earlier for earlier, later in pairwise(contender()[5:])]
    ours, theirs = map(median, gaps.values())
    header = "Hedgerow, with TLS | Flower's FedAvg, without | Speed-up"
    table("A gRPC round of MNIST FedSGD, 20 processes, in ms", header, [[ms(ours), ms(theirs), ratio(theirs, ours)]])

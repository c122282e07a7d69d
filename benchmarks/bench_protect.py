"""A whole aggregation under `protect`, beside the same Flower strategy without it, in both APIs."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server import SimpleClientManager
from flwr.server import strategy as older
from flwr.serverapp import strategy as newer
from flwr.supercore.task_identity import TaskIdentity
from measuring import ms, race, ratio, table

import hedgerow

CLIENTS = 20
# The study's CCT, as one array and as many; a small perceptron; and a model of ResNet-18's size.
MODELS = [(1, 284_000), (40, 284_000), (6, 60_000), (60, 11_000_000)]

Arrays = list[np.ndarray]


def message_round(strategy: Any, start: Arrays, trained: list[Arrays]) -> Callable[[], object]:
    grid = SimpleNamespace(get_node_ids=lambda: range(CLIENTS))
    requests = strategy.configure_train(1, ArrayRecord(start), ConfigRecord(), grid)
    replies = [
        Message(
            RecordDict({"arrays": ArrayRecord(own), "metrics": MetricRecord({"num-examples": 1})}), reply_to=request
        )
        for request, own in zip(requests, trained, strict=True)
    ]
    return lambda: strategy.aggregate_train(1, replies)[0]["0"]


def older_round(strategy: Any, start: Arrays, trained: list[Arrays]) -> Callable[[], object]:
    proxies, manager = [SimpleNamespace(cid=str(client)) for client in range(CLIENTS)], SimpleClientManager()
    for proxy in proxies:
        manager.register(proxy)
    strategy.configure_fit(1, ndarrays_to_parameters(start), manager)
    fits = [FitRes(Status(Code.OK, ""), ndarrays_to_parameters(own), 1, {}) for own in trained]
    return lambda: strategy.aggregate_fit(2, list(zip(proxies, fits, strict=True)), [])[0].tensors


def rows() -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    for count, size in MODELS:
        start, *trained = (list(random.random((count, size // count), np.float32)) for _ in range(CLIENTS + 1))
        for name, api, one_round in [("Message", newer, message_round), ("older", older, older_round)]:
            contenders = {"FedAvg": api.FedAvg(), "mean": hedgerow.protect(api.FedAvg(), "mean")}
            times = race({key: one_round(strategy, start, trained) for key, strategy in contenders.items()})
            plain, ours = times["FedAvg"], times["mean"]
            yield [f"{size:,}", str(count), name, ms(ours), ms(plain), ratio(plain, ours)]


def main(device: str) -> None:
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 0
    title = f'`protect(FedAvg(), "mean")`, n = {CLIENTS}, in ms'
    table(title, "Values | Arrays | API | Protected | FedAvg | Speed-up", rows())

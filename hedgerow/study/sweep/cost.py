"""Estimating a sweep's cost from a few timed steps on blank samples. Only natural clients need their data."""

import time
from collections.abc import Iterable
from functools import cache
from statistics import fmean

import numpy as np
import torch

from hedgerow.algorithms import Algorithm, make_algorithm
from hedgerow.client.client import Client
from hedgerow.common.devices import choose_device
from hedgerow.experiment.config import Config, Training
from hedgerow.experiment.shares import dataset_of, training_shares
from hedgerow.tasks import build_model

_TIMING_SECONDS = 0.5
_LARGEST_TIMED_BATCH = 256


def training_seconds(cells: Iterable[Config]) -> float:
    """For one job at a time, with every client training. Aggregation and evaluation come on top."""
    total = 0.0
    for config in cells:
        clients, samples, size = config.per_round, config.batch_size * config.local_steps, config.batch_size
        algorithm = make_algorithm(config.algorithm)
        if config.natural or config.local_epochs or type(algorithm).batch_size is not Algorithm.batch_size:
            sizes = _sizes(config.training.model_dump_json())
            clients = min(config.clients_per_round or len(sizes), len(sizes))
            size = algorithm.batch_size(config, max(sizes))
            samples = fmean(algorithm.samples_trained(config, count, 1) for count in sizes)
        elif algorithm.sends_gradients:
            samples = size
        clients, batch = 1 if config.algorithm == "pooled" else clients, min(size, _LARGEST_TIMED_BATCH)
        timed = Training(
            dataset=config.dataset,
            model=config.model,
            # Blank samples would flatter sparse steps.
            batching="auto" if config.batching == "sparse" else config.batching,
            precision=config.precision,
            batch_size=batch,
            local_steps=1,
        )
        seconds = _step_seconds(timed.model_dump_json(), config.device, config.threads or 1)
        total += config.rounds * clients * samples / batch * seconds
    return total


@cache
def _sizes(training: str) -> list[int]:
    settings = Training.model_validate_json(training)
    return [len(rows) for rows in training_shares(dataset_of(settings), settings).rows]


@cache
def _step_seconds(training: str, device_name: str, threads: int) -> float:
    """For one client's step."""
    settings = Training.model_validate_json(training)
    torch.set_num_threads(threads)
    dataset, device = dataset_of(settings), choose_device(device_name)
    model = build_model(settings.model, dataset, 0).to(device)
    samples, rows = dataset.blank(settings.batch_size).to(device), np.arange(settings.batch_size)
    client = Client(settings, dataset, model, samples, dict.fromkeys(range(settings.clients), rows))
    # One chunk stands for them all.
    del client.shards[client.chunk :]
    weights = client.layout.flatten(model.state_dict())
    out = weights.new_empty(len(client.shards), len(weights))
    times: list[float] = []
    while len(times) < 2 or sum(times) < _TIMING_SECONDS:
        started = time.perf_counter()
        client.train(weights, 1, 0.1, out).tolist()
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:])) / len(out)

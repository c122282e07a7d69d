"""How long a sweep will take: its training from a few timed steps on blank samples, and the rest from real rounds."""

import logging
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
import torch

from hedgerow.algorithms import Algorithm, make_algorithm
from hedgerow.client.client import Client
from hedgerow.common.devices import choose_device
from hedgerow.common.errors import CannotHoldError
from hedgerow.common.processes import start_child
from hedgerow.common.spec import parse_spec
from hedgerow.common.user_code import load_plugins
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config, Training
from hedgerow.experiment.shares import dataset_of, training_shares
from hedgerow.server.loop import OnRound
from hedgerow.tasks import DATASETS, Dataset, Samples, build_model
from hedgerow.tasks.dataset import Split

from .grid import as_cell

_BUDGET_SECONDS = 20
_TIMING_SECONDS = 0.5
_LARGEST_TIMED_BATCH = 256
_TIMED_ROUNDS = 3
_LONGEST_TIMED_TRAINING = 0.2
_STAND_IN_TRAIN, _STAND_IN_TEST = 3000, 500
# As in MNIST and CIFAR.
_ASSUMED_TEST = 10_000


class Estimate(NamedTuple):
    """In seconds, for one job at a time."""

    total: float
    training: float


class _Timing(NamedTuple):
    beyond_training: float
    """What a round spends on the attack, the rule and the record."""
    evaluation: float


class _Enough(Exception):
    pass


def estimate(cells: Collection[Config]) -> Estimate:
    tasks: dict[tuple[Any, ...], list[Config]] = defaultdict(list)
    for config in cells:
        tasks[config.plugins, config.dataset, config.model, config.algorithm, config.per_round].append(config)
    rest = sum(_beyond_training(configs, _BUDGET_SECONDS / len(tasks)) for configs in tasks.values())
    training = _training_seconds(cells)
    return Estimate(training + max(rest, 0), training)


def _training_seconds(cells: Iterable[Config]) -> float:
    """For one job at a time, with every client training. Only natural clients need their data."""
    total = 0.0
    for config in cells:
        clients, samples, size = config.per_round, config.batch_size * config.local_steps, config.batch_size
        algorithm = make_algorithm(config.algorithm)
        if config.natural or config.local_epochs or type(algorithm).batch_size is not Algorithm.batch_size:
            sizes = _sizes(config.training)  # pyright: ignore[reportArgumentType]
            clients = min(config.clients_per_round or len(sizes), len(sizes))
            size = algorithm.batch_size(config, max(sizes))
            samples = fmean(algorithm.samples_trained(config, count, 1) for count in sizes)
        elif algorithm.sends_gradients:
            samples = size
        clients, batch = 1 if config.algorithm == "pooled" else clients, min(size, _LARGEST_TIMED_BATCH)
        timed = Training(
            dataset=config.dataset,
            # These two decide how the data is read.
            partition=config.partition if config.natural else "iid",
            data_version=config.data_version,
            model=config.model,
            # Blank samples would flatter sparse steps.
            batching="auto" if config.batching == "sparse" else config.batching,
            precision=config.precision,
            batch_size=batch,
            local_steps=1,
        )
        seconds = _step_seconds(timed, config.device, config.threads or 1)  # pyright: ignore[reportArgumentType]
        total += config.rounds * clients * samples / batch * seconds
    return total


@cache
def _sizes(settings: Training) -> list[int]:
    return [len(rows) for rows in training_shares(dataset_of(settings), settings).rows]


@cache
def _step_seconds(settings: Training, device_name: str, threads: int) -> float:
    """For one client's step."""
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


def _beyond_training(cells: Sequence[Config], budget: float) -> float:
    """Kinds of cell are timed in a random order until the budget is spent, and the rest count as their mean."""
    kinds, deadline = {_kind(config): config for config in cells}, time.perf_counter() + budget
    timings, refused = dict[Config, _Timing](), set[Config]()
    for kind in random.Random(0).sample(list(kinds), len(kinds)):
        try:
            if time.perf_counter() < deadline or not timings:
                timings[kind] = _timing(kinds[kind], evaluate=not timings)
        except CannotHoldError:
            refused.add(kind)
        except Exception:  # The sweep itself will say why, and the fault may lie with the stand-in samples.
            continue
    if not timings:
        return 0
    seconds = {kind: timing.beyond_training for kind, timing in timings.items()}
    seconds |= {kind: -_round_training(kinds[kind]) for kind in refused}
    typical, evaluation = fmean(seconds.values()), next(iter(timings.values())).evaluation
    rounds = sum(config.rounds * seconds.get(_kind(config), typical) for config in cells)
    evaluations = sum(config.rounds // config.evaluate_every for config in cells if _kind(config) not in refused)
    return rounds + evaluations * evaluation + len(cells) * _start_seconds([kinds[kind] for kind in timings][:3])


def _kind(config: Config) -> Config:
    return config.model_copy(update={"seed": 0, "learning_rate": 1.0, "rounds": 1})


def _round_training(config: Config) -> float:
    return _training_seconds([config]) / config.rounds


def _brief(config: Config) -> Config:
    changes: dict[str, Any] = {"engine": "local", "observers": (), "stop_at_target": False}
    if _round_training(config) > _LONGEST_TIMED_TRAINING:
        changes |= {"local_epochs": 0, "local_steps": 1, "batch_size": 2}
    return as_cell(config).model_copy(update=changes)


def _timing(config: Config, *, evaluate: bool) -> _Timing:
    """The first round loads libraries, so it does not count. The evaluation follows the timed rounds."""
    last, ends = 1 + _TIMED_ROUNDS + evaluate, []

    def on_round(record: dict[str, Any]) -> None:
        ends.append((time.perf_counter(), record["seconds"]))
        if len(ends) == last:
            raise _Enough

    brief = _brief(config)
    brief = brief.model_copy(update={"rounds": max(config.rounds, last + 1), "evaluate_every": last + (not evaluate)})
    scale = _play(brief, on_round)
    each_round = (ends[_TIMED_ROUNDS][0] - ends[0][0]) / _TIMED_ROUNDS
    return _Timing(each_round - _round_training(brief), (ends[-1][0] - ends[-2][0] - ends[-1][1]) * scale)


def _start_seconds(cells: Sequence[Config]) -> float:
    """A process that plays one round. The very first also starts the helper that they are forked from."""
    times = []
    for config in [cells[0], *cells]:
        brief, started = _brief(config).model_copy(update={"rounds": 1}), time.perf_counter()
        start_child(_play_out, brief).join()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def _play_out(config: Config) -> None:
    _play(config, lambda record: None)


def _play(config: Config, on_round: OnRound) -> float:
    """Returns how many times larger the real held-out samples are than those that were scored."""
    load_plugins(config.plugins)
    with tempfile.TemporaryDirectory() as folder, _without_downloads(config) as scale, suppress(_Enough):
        run_experiment(config, Path(folder), on_round=on_round)
    return scale


@contextmanager
def _without_downloads(config: Config) -> Iterator[float]:
    """Random samples stand in for a data set that may not be on this machine yet."""
    name, kind = parse_spec(config.dataset)[0], type(DATASETS.build(config.dataset))

    class StandIn(kind):
        def load(self, split: Split) -> Samples:
            count = max(_STAND_IN_TRAIN, 20 * config.clients) if split == "train" else _STAND_IN_TEST
            inputs, labels = self.blank(count)
            return Samples(torch.randint_like(inputs, 2), torch.randint_like(labels, self.class_count))

    stands_in = kind.fetch is not Dataset.fetch and not kind.is_private and not config.natural
    StandIn.name, DATASETS[name] = name, StandIn if stands_in else kind
    logging.disable(logging.WARNING)
    try:
        yield _ASSUMED_TEST / _STAND_IN_TEST if stands_in else 1
    finally:
        logging.disable(logging.NOTSET)
        DATASETS[name] = kind

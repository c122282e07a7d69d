"""Time and peak memory as clients and parameters grow. Linux only."""

import ctypes
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from measuring import megabytes, ms, table

from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import read_source
from hedgerow.runs.records import read_summary
from hedgerow.strategies import make_rule

CLIENTS = (20, 200, 1000)
PARAMETERS = (10**5, 10**6, 10**7)
RULES = ("mean", "median", "krum", "geomed", "clipped-clustering")


def cost(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the megabytes by which resident memory rose at its peak."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, started = megabytes("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - started, megabytes("VmHWM") - before


def rule_rows() -> Iterator[list[str]]:
    for name in RULES:
        make_rule(name, f=5)(torch.randn(20, 10**5))
    for clients, parameters in itertools.product(CLIENTS, PARAMETERS):
        row = [f"{clients:,}", f"{parameters:,}", f"{4e-6 * clients * parameters:,.0f}"]
        if 4 * clients * parameters > psutil.virtual_memory().available / 2:
            yield row + ["does not fit"] + ["-"] * (len(RULES) - 1)
            continue
        updates = torch.rand(clients, parameters)
        costs = [cost(partial(make_rule(name, f=clients // 4), updates)) for name in RULES]
        del updates
        yield row + [f"{ms(seconds)} / {memory:.0f}" for seconds, memory in costs]


def round_rows() -> Iterator[list[str]]:
    base = read_source("paper-mnist-fedsgd") | {"attack": "ipm", "batch_size": 60, "rounds": 4, "device": "cpu"}
    for clients in CLIENTS:
        config = Config.of(base | {"strategy": "trimmed-mean", "clients": clients, "byzantine": clients // 4})
        with TemporaryDirectory() as folder:
            _, memory = cost(partial(run_experiment, config, Path(folder)))
            seconds = read_summary(Path(folder))["seconds_per_round"]
        yield [f"{clients:,}", ms(seconds), f"{memory:,.0f}"]


def main(device: str) -> None:
    table("One call: ms / MB beyond the matrix", f"n | d | Matrix, MB | {' | '.join(RULES)}", rule_rows())
    table("MNIST FedSGD under IPM with TrimmedMean, batch 60", "Clients | ms a round | MB for the run", round_rows())

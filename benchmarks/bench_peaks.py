"""The memory that a run is estimated to need, beside the most that it then takes. Linux only."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import psutil
from measuring import megabytes, table
from torch import nn

from hedgerow.algorithms import Algorithm
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.server import memory, planning

BASE = {"model": "bench_peaks:wide", "rounds": 3, "local_steps": 2, "checkpoint_seconds": 0, "device": "cpu"}
UNDEFENDED = {"strategy": "mean", "attack": "none"}
CASES = [
    {},
    {"strategy": "bulyan", "f": 4},
    {"strategy": "bucketing+median"},
    {"strategy": "recommended", "attack": "alie"},
    {"strategy": "momentum+nnm+median", "attack": "optimal-alie:evaluations=10"},
    {"strategy": "nnm+median", "attack": "noise:std=1e39", "placement": "random"},
    {"attack": "min-max"},
    {"algorithm": "fedadam"},
    {"algorithm": "scaffold"},
    {"algorithm": "client-momentum", "clients": 40, "clients_per_round": 10, "rounds": 8},
    {"model": "bench_peaks:frozen"},
    {"engine": "grpc", "clients": 8, "attack": "alie", "byzantine": 2},
    {"engine": "grpc", "clients": 4, "algorithm": "scaffold"},
    {"model": "reference", "dataset": "mnist"},
    {"model": "reference", "dataset": "cifar10", "clients": 4, "rounds": 1, "batch_size": 64},
]


def wide() -> nn.Module:
    """2.5 million parameters."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 1550), nn.Tanh(), nn.Linear(1550, 1550), nn.Linear(1550, 10))


def frozen() -> nn.Module:
    base = nn.Sequential(nn.Flatten(), nn.Linear(64, 5000), nn.Linear(5000, 5000)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(5000, 10))


def measure(settings: dict[str, Any]) -> tuple[float, float]:
    """Estimated and measured MB, from the check onwards. Pages of libraries, which Linux can drop, are left out."""
    seen: dict[str, float] = {"clients": 0}

    def check(plan: Plan, algorithm: Algorithm) -> None:
        needs = memory.bytes_needed(plan, algorithm, plan.config.clients * (plan.config.engine == "grpc"))
        seen.update(estimate=sum(needs) / 1e6, before=megabytes("RssAnon"))
        # This resets the peak.
        Path("/proc/self/clear_refs").write_text("5")

    def add_clients(record: dict[str, Any]) -> None:
        """Each one's own peak, though they need not all peak at once."""
        processes = psutil.Process().children(recursive=True)
        past = sum(megabytes("VmHWM", p.pid) - megabytes("VmRSS", p.pid) for p in processes)
        seen["clients"] = past + sum(p.memory_full_info().pss / 1e6 for p in processes)

    with TemporaryDirectory() as folder, mock.patch.object(planning, "check_memory", check):
        run_experiment(Config.of(BASE | UNDEFENDED | settings), Path(folder), on_round=add_clients)
    return seen["estimate"], megabytes("VmHWM") - megabytes("RssFile") - seen["before"] + seen["clients"]


def row(settings: dict[str, Any]) -> list[str]:
    """In a process of its own, so that no run reuses another's memory."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        estimate, peak = pool.submit(measure, settings).result()
    name = " ".join(f"{key}={value}" for key, value in settings.items()) or "mean"
    return [name, f"{estimate:,.0f}", f"{peak:,.0f}", f"{estimate / peak:.2f}"]


def main(device: str) -> None:
    table("Memory on the CPU", "Run | Estimated MB | Measured MB | Ratio", map(row, CASES))

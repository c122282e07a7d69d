"""A client's peak memory for each model, and the memory of a long `grpc` run. Linux only."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from measuring import megabytes, table

from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.serving import serve
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import read_source


def client_peak(settings: dict[str, object]) -> float:
    """`hedgerow client` with a twentieth of the data, after training and evaluating."""
    config = Config.of(settings | {"attack": "none", "rounds": 3, "evaluation": "clients", "device": "cpu"})
    config = config.model_copy(update={"local_steps": min(config.local_steps, 5), "quorum": 1, "join_timeout": 12.0})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address(*probe.getsockname())
    peaks: list[float] = []
    command = [sys.executable, "-m", "hedgerow", "client", "--server", str(address), "--id", "0", "--device", "cpu"]
    with (
        TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as client,
    ):
        try:
            serve(
                config, Path(folder), False, lambda record: peaks.append(megabytes("VmHWM", client.pid)), address, None
            )
        finally:
            client.kill()
    return peaks[-1]


def long_run_rows() -> Iterator[list[str]]:
    rows = []

    def sample(record: dict) -> None:
        if record["round"] in (200, 500, 1000, 1500, 2000):
            clients = [child for helper in psutil.Process().children() for child in helper.children()]
            largest = max(megabytes("VmRSS", client.pid) for client in clients)
            rows.append([f"{record['round']:,}", f"{megabytes('VmRSS'):.1f}", f"{largest:.1f}"])

    with TemporaryDirectory() as folder:
        run_experiment(Config(engine="grpc", rounds=2000, device="cpu"), Path(folder), on_round=sample)
    yield from rows


def main(device: str) -> None:
    table("The default run on `grpc`: resident MB", "Round | Server | Largest client", long_run_rows())
    cases = {"digits": {}, "mnist": read_source("paper-mnist-fedavg"), "cifar10": read_source("paper-cifar10-fedavg")}
    table("One client", "Data set | Peak MB", ([name, f"{client_peak(case):,.0f}"] for name, case in cases.items()))

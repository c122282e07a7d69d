"""The peak memory of `hedgerow server` above its idle size, as a multiple of the round's matrix. Linux only.

The clients are threads that answer at once with a prepared update, so all replies arrive together: the worst case.
"""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import numpy as np
from measuring import megabytes, table
from torch import nn

from hedgerow.common import protocol
from hedgerow.common.npy import read_npy, write_npy
from hedgerow.engines.grpc import wire
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.credentials import Credential
from hedgerow.engines.grpc.enrolment import client_folder, enroll
from hedgerow.engines.grpc.stream import open_stream
from hedgerow.models.perceptron import perceptron
from hedgerow.runs.records import read_metrics

ROUNDS = 4
# The clients, the width of the model's second hidden layer, and the rule.
CASES = [(8, 2400, "median"), (20, 2400, "mean"), (20, 2400, "clipped-clustering"), (100, 480, "krum")]
FEATURES, CLASSES = 1024, 10


def wide() -> nn.Module:
    return perceptron(64, FEATURES, int(os.environ["WIDTH"]), CLASSES)


@cache
def update(shapes: tuple[tuple[int, ...], ...]) -> bytes:
    random = np.random.default_rng(0)
    arrays = [write_npy(random.standard_normal(shape, np.float32) / 1000) for shape in shapes]
    return wire.encode_response(protocol.TRAIN, wire.Response(arrays, {protocol.SAMPLES: 1, protocol.KIND: "delta"}))


def answer(address: Address, credential: Credential) -> None:
    reply = None
    with suppress(grpc.RpcError), open_stream(address, credential) as (requests, replies):
        for content in requests:
            if len(content) < 10_000:
                if wire.decode_request(content).kind == wire.DISMISS:
                    return
                replies.put(wire.encode_response(protocol.QUERY, wire.Response()))
            else:
                reply = reply or update(tuple(read_npy(a).shape for a in wire.decode_request(content).arrays.values()))
                replies.put(reply)


def peak_above_idle(clients: int, width: int, rule: str, folder: Path) -> float:
    """In MB. The server is idle once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address(*probe.getsockname())
    enroll(folder, clients)
    command = f"-m hedgerow server --address {address} --clients {clients} --strategy {rule} --rounds {ROUNDS}"
    settings = ["--set=model=bench_server:wide", "--set=device=cpu", "--set=f=1", "--set=checkpoint_seconds=0"]
    # Evidence has a limit of its own.
    settings.append("--set=evidence=false")
    paths = ["--credentials", folder / "server", "--out", folder / "run"]
    with subprocess.Popen(
        [sys.executable, *command.split(), *settings, *paths],
        cwd=Path(__file__).parent,
        env=os.environ | {"WIDTH": str(width)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        assert server.stderr and any("listening" in line for line in server.stderr), "the server did not start"
        idle = peak = megabytes("VmRSS", server.pid)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")
        with ThreadPoolExecutor(clients) as pool:
            for client in range(clients):
                pool.submit(answer, address, Credential.read(client_folder(folder, client), "client"))
            while server.poll() is None:
                # A process that has just ended has no figures.
                with suppress(IndexError):
                    peak = megabytes("VmHWM", server.pid)
                time.sleep(0.05)
    records = list(read_metrics(folder / "run"))
    assert len(records) == ROUNDS and not any(record.get("dropped") for record in records), records
    return peak - idle


def row(clients: int, width: int, rule: str) -> list[str]:
    parameters = 65 * FEATURES + (FEATURES + 1 + CLASSES) * width + CLASSES
    with TemporaryDirectory() as folder:
        matrix, peak = 4e-6 * clients * parameters, peak_above_idle(clients, width, rule, Path(folder))
    return [str(clients), f"{parameters:,}", rule, f"{matrix:,.0f}", f"{peak:,.0f}", f"{peak / matrix:.1f}x"]


def main(device: str) -> None:
    header = "Clients | Parameters | Rule | Matrix, MB | Peak above idle, MB | Ratio"
    table("The gRPC server's memory, with TLS", header, (row(*case) for case in CASES))

"""Bytes on the wire and accuracy, with and without compression, on a process for each client.

A relay counts all that passes on the honest clients' TLS connections, from the handshake to the dismissal. Attackers
connect directly, because the wiretap that briefs them is no part of a real federation.
"""

import sys
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from measuring import table

import hedgerow
from hedgerow.common.processes import start_child, stop_children
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client_process import run_client
from hedgerow.engines.grpc.enrolment import client_folder, enroll
from hedgerow.engines.grpc.grid import listening
from hedgerow.experiment.config import Config
from hedgerow.numerics import one_bit
from hedgerow.server.federation import GridFederation
from hedgerow.server.loop import round_loop

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from traffic import Relay

FEDERATION = {"dataset": "mnist", "clients": 5, "byzantine": 1, "rounds": 60, "evaluate_every": 60, "device": "cpu"}
MODELS = {"Perceptron": "reference", "LeNet": "user_models:LeNet"}
ATTACKS = ("none", "alie")
AUDITED = {"clients": 10, "byzantine": 2, "rounds": 30, "learning_rate": 0.3, "device": "cpu", "budget": 4, "jobs": 1}


def on_processes(settings: dict[str, Any]) -> tuple[float, float]:
    """The accuracy in percent, and the megabytes of each honest client."""
    config = Config.of(settings | {"engine": "grpc"})
    children: list[BaseProcess] = []
    with TemporaryDirectory() as folder, round_loop(config, Path(folder, "run"), False, lambda record: None) as loop:
        enroll(credentials := Path(folder, "credentials"), config.clients)
        try:
            with listening(loop, Address("127.0.0.1", 0), credentials / "server") as grid:
                relay = Relay(grid.server.address)
                for client in range(config.clients):
                    address = grid.server.address if client in loop.plan.attackers else relay.address
                    children.append(start_child(run_client, config, address, client_folder(credentials, client)))
                summary = loop.run(GridFederation(loop, grid))
        finally:
            stop_children(children)
    relay.close()
    assert not summary["dropped_replies"]
    return 100 * summary["accuracy"], relay.total / 1e6 / summary["honest"]


def wire_rows() -> Iterator[list[object]]:
    for name, model in MODELS.items():
        for attack in ATTACKS:
            given = FEDERATION | {"model": model, "attack": attack}
            (plain, many), (short, few) = (on_processes(given | {"compression": c}) for c in ("none", "auto"))
            yield [name, attack, f"{many:.2f}", f"{few:.3f}", f"{many / few:.1f}x", f"{plain:.2f}", f"{short:.2f}"]


def audit_rows() -> Iterator[list[object]]:
    for compression in ("none", "auto"):
        with TemporaryDirectory() as folder:
            audit = hedgerow.audit(out=folder, compression=compression, **AUDITED)
        yield [compression, *(f"{100 * audit.result[key]:.1f}" for key in ("ceiling", "worst")), audit.worst_attack]


def codec_row(length: int = 10**6, laps: int = 9) -> list[object]:
    vector, times = torch.randn(length), []
    for _ in range(laps):
        started = time.process_time()
        code = one_bit.encode(vector, np.random.default_rng(0))
        between = time.process_time()
        one_bit.decode(code, length, np.random.default_rng(0))
        times.append((between - started, time.process_time() - between))
    return [f"{length:,}", *(f"{1000 * seconds:.1f}" for seconds in np.median(times, axis=0))]


def main(device: str) -> None:
    table("The codec, in ms of CPU", "Values | Encoding | Decoding", [codec_row()])
    header = "Model | Attack | MB, plain | MB, compressed | Fewer bytes | Accuracy, plain | Accuracy, compressed"
    table(f"MNIST on 5 processes for {FEDERATION['rounds']} rounds; bytes for each honest client", header, wire_rows())
    table("A small audit of the default rule on digits", "Compression | Ceiling | Worst case | Attack", audit_rows())

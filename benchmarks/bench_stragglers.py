"""Rounds of 20 client processes over TLS, with a fifth of them behind 8 kB/s in each direction."""

import logging
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from measuring import ms, table

from hedgerow.common.processes import start_child, stop_children
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client_process import run_client
from hedgerow.engines.grpc.enrolment import client_folder, enroll
from hedgerow.engines.grpc.grid import listening
from hedgerow.experiment.config import Config
from hedgerow.server.federation import GridFederation
from hedgerow.server.loop import round_loop
from hedgerow.tasks.partitions import PARTITIONS, Partition

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from traffic import Relay

CLIENTS, SLOW, RATE, ROUNDS = 20, 4, 8000, 100
# The helper that forks the clients cannot find this module, and each would import PyTorch for itself.
PRELOAD = [run_client.__module__, listening.__module__, "hedgerow.tasks.builtin", "sklearn.datasets"]
SHARED = {"clients": CLIENTS, "rounds": ROUNDS, "engine": "grpc", "device": "cpu", "metrics": "per_class_accuracy"}
NINES = {"partition": "slow-nines", "attack": "none"}
CASES: dict[str, dict[str, Any]] = {
    "no attack, f = 6": {"attack": "none", "f": 6},
    "5 ALIE attackers answer first": {"attack": "alie"},
    "only the slow hold nines, f = 0": NINES,
    "only the slow hold nines, f = 6": NINES | {"f": 6},
}


@PARTITIONS.register("slow-nines")
class SlowNines(Partition):
    """Equal shares, in which the nines are half of the slow clients' samples."""

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        order = random.permutation(len(labels))
        fast, slow = np.split(order[np.argsort(labels[order] == 9, kind="stable")], [len(order) * 4 // 5])
        return [*np.array_split(fast, clients - SLOW), *np.array_split(random.permutation(slow), SLOW)]


class Result(NamedTuple):
    seconds: float
    """The mean from one round's end to the next, with evaluations and checkpoints."""
    accuracy: float
    nines: float
    ages: list[int]
    """Of the slow clients' answers."""


def client(config: Config, address: Address, credential: Path) -> None:
    """A function of this module, so that the process has its partition."""
    run_client(config, address, credential)


def measure(settings: dict[str, Any], rate: int | None) -> Result:
    config, ends, records, children = Config.of(SHARED | settings), [], [], []

    def on_round(record: dict[str, Any]) -> None:
        ends.append(time.perf_counter())
        records.append(record)

    with TemporaryDirectory() as folder, round_loop(config, Path(folder, "run"), False, on_round) as loop:
        enroll(keys := Path(folder, "keys"), CLIENTS)
        with (
            listening(loop, Address("127.0.0.1", 0), keys / "server") as grid,
            Relay(grid.server.address, rate, rate) as relay,
        ):
            try:
                for k in range(CLIENTS):
                    address = relay.address if k >= CLIENTS - SLOW else grid.server.address
                    children.append(start_child(client, config, address, client_folder(keys, k), preload=PRELOAD))
                summary = loop.run(GridFederation(loop, grid))
            finally:
                stop_children(children)
    ages = [r["round"] - asked for r in records for k, asked in r.get("arrivals", {}).items() if k >= CLIENTS - SLOW]
    seconds = fmean(later - earlier for earlier, later in pairwise(ends))
    return Result(seconds, summary["accuracy"], summary["per_class_accuracy/9"], ages)


def compare(name: str) -> list[object]:
    even, thin = measure(CASES[name], None), measure(CASES[name] | {"wait_for": 0.8}, RATE)
    scores = (f"{100 * score:.1f}" for score in (even.accuracy, thin.accuracy, even.nines, thin.nines))
    behind = f"{len(thin.ages)}, {fmean(thin.ages or [np.nan]):.0f} rounds old"
    return [name, ms(even.seconds), ms(thin.seconds), f"{thin.seconds / even.seconds:.2f}", *scores, behind]


def main(device: str) -> None:
    logging.getLogger("hedgerow").setLevel(logging.ERROR)
    table(
        f"{ROUNDS} rounds of digits: even links and wait_for = 1, and then {SLOW} thin links and wait_for = 0.8",
        "Case | Even, ms | Thin, ms | Ratio | Even, % | Thin, % | Nines, even | Nines, thin | Slow answers",
        map(compare, CASES),
    )
    waiting = measure(CASES["no attack, f = 6"] | {"rounds": 3}, RATE)
    print(f"\nWith thin links and wait_for = 1, a round takes {ms(waiting.seconds)} ms.")

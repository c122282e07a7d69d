"""The Python entry points, on a small and a large input, each beside the same work without Hedgerow's part in it."""

import contextlib
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas
from bench_dashboard import make_run
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from measuring import Line, race_rounds
from opacus.accountants import RDPAccountant

import hedgerow
from hedgerow.study.dashboard.serving import Page
from hedgerow.study.dashboard.view import View

NODES = 10
Work = Callable[[], object]


def line(work: str, given: str, ours: Work, peer: str, theirs: Work, calls: int = 3) -> Line:
    # These two work in other processes, whose CPU time would not count.
    timer = time.perf_counter if work in ("`sweep()`", "`audit()`") else None
    times = race_rounds({"ours": ours, "theirs": theirs}, calls, timer)
    return Line(work, given, times["ours"], peer, times["theirs"])


def noisy_app(size: int) -> ClientApp:
    """Its training is one addition, so that the wrappers' own cost shows."""
    app, steps = ClientApp(), np.random.default_rng(0).standard_normal((NODES, size), np.float32)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        arrays = ArrayRecord([message.content["arrays"]["0"].numpy() + steps[context.node_id]])
        return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message)

    return app


def flower_round(strategy: Any, app: Any, size: int) -> Work:
    settings = [{"partition-id": node, "num-partitions": NODES} for node in range(NODES)]
    contexts = [Context(0, node, own, RecordDict(), {}) for node, own in enumerate(settings)]
    arrays = ArrayRecord([np.zeros(size, np.float32)])

    def exchange(requests: Iterable[Message], timeout: float | None = None) -> list[Message]:
        return [app(request, contexts[request.metadata.dst_node_id]) for request in requests]

    grid, numbers = SimpleNamespace(get_node_ids=lambda: range(NODES), send_and_receive=exchange), itertools.count(1)

    def play() -> None:
        nonlocal arrays
        requests = strategy.configure_train(number := next(numbers), arrays, ConfigRecord(), grid)
        arrays = strategy.aggregate_train(number, exchange(requests))[0]

    return play


def flower_lines() -> Iterator[Line]:
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 0
    for size in (10_000, 1_000_000):
        app = partial(noisy_app, size)
        pairs = {
            "protect": (hedgerow.protect(FedAvg()), app()),
            "private": (FedAvg(), hedgerow.private(app(), clip=1, noise=1)),
            "attacked": (FedAvg(), hedgerow.attacked(app(), "sign-flip", [0, 1])),
            "compressed": (hedgerow.protect(FedAvg(), "mean", compression="auto"), hedgerow.compressed(app())),
        }
        for name, pair in pairs.items():
            plain = flower_round(FedAvg(), app(), size)
            yield line(f"`{name}()`", f"{NODES} x {size:,}", flower_round(*pair, size), "plain Flower", plain)


def opacus_epsilon(rounds: int) -> float:
    accountant = RDPAccountant()
    accountant.history = [(2.0, 1.0, rounds)]
    return accountant.get_epsilon(1e-5)


def read_records(run: Path) -> list[Any]:
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


def study_lines(folder: Path) -> Iterator[Line]:
    outs = (folder / f"out-{number}" for number in itertools.count())
    for rounds in (2, 50):
        given, run = f"digits, {rounds} rounds", lambda r=rounds, **more: hedgerow.run(rounds=r, out=next(outs), **more)
        yield line("`run()`", given, run, "`run()` of Mean", partial(run, strategy="mean", attack="none"), 1)
        yield line("`sweep()`", given, lambda r=rounds: hedgerow.sweep(rounds=r, out=next(outs)), "`run()`", run, 1)
    audit = partial(hedgerow.audit, rounds=2, budget=4, jobs=1)
    yield line("`audit()`", "a budget of 4", lambda: audit(out=next(outs)), "one `run()`", partial(run, 2), 1)
    table = pandas.DataFrame(np.random.default_rng(0).normal(size=(100_000, 10))).add_prefix("x")
    table[:500].assign(label=table["x0"] > 0).to_csv(folder / "table.csv", index=False)
    trained = hedgerow.run(dataset=str(folder / "table.csv"), rounds=2, out=next(outs))
    for rows in (table[:100], table):
        yield line("`Run.predict()`", f"{len(rows):,} x 10", partial(trained.predict, rows), "its CSV", rows.to_csv, 1)
    for rounds in (100, 20_000):
        (long := next(outs)).mkdir()
        make_run(long, 20, 20, rounds)
        given, floor = f"{rounds:,} rounds", ("parsing its records", partial(read_records, long))
        yield line("`load().history`", given, lambda run=long: hedgerow.load(run).history, *floor, 1)
        yield line("The page of `dashboard`", given, lambda run=long: Page(View(run)).render(), *floor, 1)
        yield line(
            "`epsilon()`", given, partial(hedgerow.epsilon, 4, rounds), "Opacus", partial(opacus_epsilon, rounds)
        )


def lines(device: str) -> Iterator[Line]:
    yield from flower_lines()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield from study_lines(Path(folder))

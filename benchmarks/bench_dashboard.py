"""The time to make the dashboard's pages for very large runs, whose records are made up."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import measuring
import numpy as np
from measuring import ms, table

from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import write_settings
from hedgerow.runs.event_log import log_event
from hedgerow.study.dashboard.serving import Page
from hedgerow.study.dashboard.view import View

# Clients, those in each round, and rounds.
SIZES = [(20, 20, 100_000), (5000, 5000, 300), (5000, 50, 100_000)]


def make_run(run: Path, clients: int, drawn: int, rounds: int) -> None:
    random = np.random.default_rng(0)
    write_settings(run / "config.toml", Config.of({"clients": clients, "rounds": rounds, "attack": "none"}))
    for client in range(clients):
        log_event(run, "joined", client=client)
    with (run / "metrics.jsonl").open("w") as file:
        for number in range(1, rounds + 1):
            ids, loss = np.sort(random.choice(clients, drawn, False)).tolist(), number**-0.2 + random.random() / 50
            record = {"round": number, "seconds": 1, "train_loss": loss, "loss": 1.1 * loss, "accuracy": 1.02 - loss}
            record |= {"clients": ids} if drawn < clients else {}
            record |= {"trust": random.dirichlet(np.full(drawn, 99)).round(4).tolist(), "dropped": {}, "skipped": None}
            record |= {"lengths": dict(zip(ids, random.uniform(0.8, 1.2, drawn).round(2).tolist(), strict=True))}
            print(json.dumps(record, separators=(",", ":")), file=file)


def _ms(work: Callable[..., object], **options: int) -> str:
    # Long enough for the view to read the status again.
    time.sleep(0.6)
    started = measuring.clock()
    work(**options)
    return ms(measuring.clock() - started)


def rows() -> Iterator[list[str]]:
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            make_run(Path(folder), *size)
            render = Page(View(Path(folder))).render
            times = _ms(render), _ms(render), _ms(render, client=7)
            yield [*(f"{number:,}" for number in size), *times, f"{len(render().encode()) / 1000:.0f}"]


def main(device: str) -> None:
    table("The dashboard, in ms", "Clients | In a round | Rounds | Start | Refresh | A client's page | kB", rows())

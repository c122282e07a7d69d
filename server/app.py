"""The server as a Flower `ServerApp`, for `flwr run`."""

import logging
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from hedgerow.runs.flower_config import config_of_run
from hedgerow.server.client_ids import ClientIdGrid
from hedgerow.server.federation import GridFederation
from hedgerow.server.loop import RoundLoop, round_loop
from hedgerow.server.relay import FlowerGrid

log = logging.getLogger("flwr")
app = ServerApp()


def run_on_grid(loop: RoundLoop, grid: Grid) -> dict[str, Any]:
    """Train on the nodes of one of Flower's runtimes."""
    config = loop.plan.config
    return loop.run(GridFederation(loop, ClientIdGrid(FlowerGrid(grid), config.clients, config.round_timeout)))


@app.main()
def main(grid: Grid, context: Context) -> None:
    # Flower streams its own log to whoever ran `flwr run`.
    ours = logging.getLogger("hedgerow")
    ours.handlers, ours.level = log.handlers, logging.INFO
    out, resume = str(context.run_config.get("out", "")), context.run_config.get("resume") is True
    with round_loop(config_of_run(context.run_config), Path(out) if out else None, resume, _log, deployed=True) as loop:
        summary = loop.directory.summary or run_on_grid(loop, grid)
        log.info("final accuracy %s; the run is in %s", summary["accuracy"], loop.directory.path.resolve())


def _log(record: dict[str, Any]) -> None:
    if record.get("accuracy") is not None:
        log.info("round %d: accuracy %.4f", record["round"], record["accuracy"])

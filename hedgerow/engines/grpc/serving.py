"""`hedgerow server`: a run whose clients connect over gRPC from wherever they are."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hedgerow.engines.launch import Run
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.numerics.columns import load_compiler
from hedgerow.server.federation import GridFederation
from hedgerow.server.loop import OnRound, round_loop
from hedgerow.server.requests import largest_reply

from .addresses import Address
from .grid import StreamGrid
from .server import StreamServer

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 30


@contextmanager
def listening(plan: Plan, address: Address, credentials: Path | None, insecure: bool = False) -> Iterator[StreamGrid]:
    """Clients are dismissed if the block ends well, and otherwise left waiting for a restart."""
    values = plan.layout.size * plan.config.per_round
    if plan.device.type == "cpu":
        # Before any client is kept waiting by it.
        load_compiler(values)
    server = StreamServer(address, plan.config.clients, largest_reply(plan), credentials, insecure)
    try:
        grid = StreamGrid(server, 4 * values, plan.config.join_timeout)
        yield grid
        grid.dismiss()
    finally:
        server.stop()


def serve(
    config: Config,
    out: Path | None,
    resume: bool,
    on_round: OnRound,
    address: Address,
    credentials: Path | None,
    insecure: bool = False,
) -> Run:
    with (
        round_loop(config, out, resume, on_round, deployed=True) as loop,
        listening(loop.plan, address, credentials, insecure) as grid,
    ):
        bare = "to this account alone" if grid.server.own_account_only else "without TLS or admission"
        security = "with TLS" if credentials else bare
        log.info("listening on %s %s, for %d clients", grid.server.address, security, config.clients)
        if loop.directory.summary is None:
            return Run(loop.directory.path, loop.run(GridFederation(loop, grid, expected=grid.server.expected())))
        log.info("%s has already finished; telling any clients that still wait", loop.directory.path)
        deadline = time.monotonic() + min(config.join_timeout, _FAREWELL_SECONDS)
        with loop.signals.welcome():
            while grid.server.expected() - grid.server.links().keys() and time.monotonic() < deadline:
                time.sleep(0.1)
        return Run(loop.directory.path, loop.directory.summary)

"""`hedgerow server`: a run whose clients connect over gRPC from wherever they are."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path

from hedgerow.engines.launch import Run
from hedgerow.experiment.config import Config
from hedgerow.server.federation import GridFederation
from hedgerow.server.loop import OnRound, RoundLoop, round_loop

from . import growth
from .addresses import Address
from .grid import StreamGrid, listening
from .server import StreamServer

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 30


def serve(
    config: Config,
    out: Path | None,
    resume: bool,
    on_round: OnRound,
    address: Address,
    credentials: Path | None,
    insecure: bool = False,
) -> Run:
    if resume and out and credentials:
        config = growth.as_grown(config, out, credentials)
    grid = None
    with ExitStack() as connections:
        while True:
            try:
                with round_loop(config, out, resume, on_round, deployed=True) as loop:
                    out, resume, expected = loop.directory.path, True, set[int]()
                    if grid:
                        grid, grid.server.clients = grid.afresh(), config.clients
                    else:
                        since = growth.open_since(loop)
                        grid = connections.enter_context(listening(loop, address, credentials, insecure, since))
                        _announce(grid.server)
                        expected = grid.server.expected()
                    if loop.directory.summary:
                        _await_leftovers(loop, grid.server)
                    else:
                        _train(loop, grid, expected)
                    return Run(out, loop.directory.summary or {})
            except growth.Outgrown as outgrown:
                config = outgrown.config


def _announce(server: StreamServer) -> None:
    bare = "to this account alone" if server.own_account_only else "without TLS or admission"
    security = "with TLS" if server.credentials else bare
    log.info("listening on %s %s, for %d clients", server.address, security, server.clients)


def _train(loop: RoundLoop, grid: StreamGrid, expected: set[int]) -> None:
    with growth.Growth(loop, grid.server) as newcomers:
        federation = GridFederation(loop, grid, newcomers.look, expected)
        with loop.running(federation):
            while not loop.finished:
                with loop.abandonable():
                    newcomers.look()
                loop.play_round(federation)


def _await_leftovers(loop: RoundLoop, server: StreamServer) -> None:
    log.info("%s has already finished; telling any clients that still wait", loop.directory.path)
    deadline = time.monotonic() + min(loop.plan.config.join_timeout, _FAREWELL_SECONDS)
    with loop.signals.welcome():
        while server.expected() - server.links().keys() and time.monotonic() < deadline:
            time.sleep(0.1)

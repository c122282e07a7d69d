"""`hedgerow server`: a run whose clients connect over gRPC from wherever they are."""

import logging
import time
from pathlib import Path

from hedgerow.engines.launch import Run
from hedgerow.experiment.config import Config
from hedgerow.server.federation import GridFederation
from hedgerow.server.loop import OnRound, round_loop

from .addresses import Address
from .grid import listening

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
    with (
        round_loop(config, out, resume, on_round, deployed=True) as loop,
        listening(loop, address, credentials, insecure) as grid,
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

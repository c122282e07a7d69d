"""A server that waits for a run's clients."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hedgerow.experiment.plan import Plan
from hedgerow.numerics.columns import load_compiler
from hedgerow.server.requests import largest_reply

from .addresses import Address
from .grid import StreamGrid
from .server import StreamServer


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

"""Making room in a running federation for clients that were enrolled after it began.

The number of clients is one of a run's settings, and f and the quorum follow from it. So the run is saved between two
rounds and resumed with more clients, inside the same process and with the same connections.
"""

import logging
import time
from concurrent.futures import Future
from pathlib import Path

from hedgerow.aggregation.tolerance import assumed_attackers, fewest_replies
from hedgerow.algorithms import make_algorithm
from hedgerow.common import protocol
from hedgerow.common.errors import InputError, excerpt
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import write_settings
from hedgerow.runs.event_log import log_event, read_log, timestamp
from hedgerow.runs.records import CONFIG, read_config
from hedgerow.server.loop import RoundLoop
from hedgerow.server.memory import check_memory
from hedgerow.server.stopping import Stopped
from hedgerow.strategies.chain import build_rule

from . import wire
from .credentials import read_roster
from .grid import with_clients
from .link import Link
from .server import StreamServer

log = logging.getLogger(__name__)

GREW = "grew"
# Every client loads its data again, so a large federation takes its newcomers in batches.
_REST_SECONDS_A_CLIENT = 0.05


class Outgrown(Stopped):
    def __init__(self, config: Config) -> None:
        BaseException.__init__(self, f"its growth to {config.clients} clients")
        self.config = config


def open_since(loop: RoundLoop) -> str | None:
    """A client that is first enrolled after this time may join beyond the seats. None if the run cannot grow."""
    config = loop.plan.config
    # A rehearsal is an experiment. Dealing samples again would put one under the noise of two clients.
    is_dealt = not (loop.plan.dataset.is_schema or config.dataset.startswith("on-device"))
    if config.attack != "none" or config.natural or (config.privacy_noise and is_dealt):
        return None
    return next((e["time"] for e in read_log(loop.directory.path) if e["event"] == "started"), timestamp())


def as_grown(config: Config, run: Path, credentials: Path) -> Config:
    """The command that began a run also resumes it, whether it or the roster counted the clients."""
    if not (run / CONFIG).exists():
        return config
    earlier = {event.get("from_clients") for event in read_log(run) if event["event"] == GREW}
    stored, enrolled = read_config(run).clients, max(read_roster(credentials), default=0) + 1
    is_same = config.clients in earlier or stored < config.clients == enrolled
    return config.model_copy(update={"clients": stored}) if is_same else config


class Growth:
    def __init__(self, loop: RoundLoop, server: StreamServer) -> None:
        self.loop, self.server = loop, server
        self._briefed: dict[Link, Future[bytes]] = {}
        self._said: set[int] = set()
        self._rests_until = time.monotonic() + _REST_SECONDS_A_CLIENT * server.clients

    def __enter__(self) -> "Growth":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        """The settings change only now, when the last round of the smaller federation has been saved."""
        if isinstance(error, Outgrown):
            run, before, after = self.loop.directory.path, self.server.clients, error.config.clients
            log_event(run, GREW, round=self.loop.statistics.rounds, from_clients=before, to_clients=after)
            if (run / CONFIG).exists():
                # Rounds that this start adds are stored when it begins, which may be still to come.
                write_settings(run / CONFIG, error.config.model_copy(update={"rounds": read_config(run).rounds}))
            log.info("the federation grows from %d to %d clients", before, after)

    def look(self) -> None:
        """Raises `Outgrown` once newcomers have loaded their data, and enough clients are there for a larger round."""
        if not self.server.has_newcomers() or time.monotonic() < self._rests_until:
            return
        links, seats = self.server.links(with_newcomers=True), self.server.clients
        self._briefed = {
            link: self._briefed.get(link) or self._brief(c, link) for c, link in links.items() if c >= seats
        }
        ready = sorted(client for client, link in links.items() if client < seats or self._is_ready(client, link))
        for count, client in reversed(list(enumerate(ready, 1))):
            if client >= seats and self._can_grow(client + 1, count):
                self.loop.signals.check()
                raise Outgrown(with_clients(self.loop.plan, client + 1).config)

    def _brief(self, client: int, link: Link) -> Future[bytes]:
        config = {protocol.PROTOCOL: protocol.VERSION, **self.server.briefing(client + 1)}
        return link.ask(wire.encode_request(wire.Request(protocol.QUERY, config=config)))

    def _is_ready(self, client: int, link: Link) -> bool:
        if not (reply := self._briefed[link]).done() or reply.exception():
            return False
        if (error := wire.decode_response(protocol.QUERY, reply.result()).error) is not None:
            self._say(client, f"client {client} is not ready: {excerpt(error, 500)}")
        return error is None

    def _can_grow(self, clients: int, present: int) -> bool:
        plan = with_clients(self.loop.plan, clients)
        config = plan.config
        f = assumed_attackers(build_rule(config.strategy, 0), config.per_round) if config.f is None else config.f
        needed = fewest_replies(build_rule(config.strategy, f), plan.quorum)
        try:
            if present * config.per_round < needed * clients:
                raise InputError(f"too few of {clients} clients would be connected for a round")
            if forgetful := self.loop.solver.undeclared_memory():
                raise InputError(f"the checkpoint would lack what {forgetful} remembers")
            check_memory(plan, make_algorithm(config.algorithm))
        except InputError as error:
            self._say(-clients, f"client {clients - 1} waits for a seat: {error}")
            return False
        return True

    def _say(self, topic: int, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", text)

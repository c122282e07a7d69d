"""Exchanging requests and replies with the clients on the gRPC stream."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import grpc
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, MetricRecord, RecordDict

from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError
from hedgerow.experiment.plan import Plan
from hedgerow.flower.messages import Answer
from hedgerow.numerics.columns import load_compiler
from hedgerow.runs.heartbeat import Presence
from hedgerow.server.loop import RoundLoop
from hedgerow.server.relay import NOT_CONNECTED, RelayGrid
from hedgerow.server.requests import briefing, largest_reply

from . import wire
from .addresses import Address
from .allocator import Allocator
from .link import Link
from .server import FLEET_FROM, StreamServer

log = logging.getLogger(__name__)

_FAREWELL_SECONDS, _LINGER_SECONDS = 2, 30
_REVOKED = Error(0, "its credential was revoked")


class _Owed(NamedTuple):
    link: Link
    reply: Future[bytes]
    kind: str
    keys: Sequence[str]
    timeout: float
    deadline: float

    def answer(self) -> Answer | None:
        if not self.reply.done():
            # Closed, so that its late reply cannot pass for the next round's. It may connect again.
            self.link.close(grpc.StatusCode.DEADLINE_EXCEEDED, f"no reply within {self.timeout:g} s")
            return None
        if failure := self.reply.exception():
            return Error(0, str(failure))
        return _decode(self.kind, self.reply.result(), self.keys)


class StreamGrid(RelayGrid):
    def __init__(self, server: StreamServer, round_bytes: int = 0, patience: float = math.inf) -> None:
        """`patience` is how many seconds the rounds may pause for a roster that cannot be read."""
        self.server, self._patience = server, patience
        self._allocator = Allocator(round_bytes, is_fleet=server.clients >= FLEET_FROM)
        self._asked_at: dict[int, float] = {}
        self._took: dict[int, float] = {}
        self._owed: dict[int, _Owed] = {}
        self._unreachable: set[int] = set()
        self._arrival = threading.Event()

    def afresh(self) -> "StreamGrid":
        """On the same connections, and with no claim to the answers that this one is owed."""
        grid = StreamGrid(self.server, patience=self._patience)
        grid._allocator = self._allocator
        return grid

    def presence(self) -> Presence:
        server, awaited, seconds = self.server, self._asked_at.copy(), self._took.copy()
        for client, since in awaited.items():
            seconds[client] = max(seconds.get(client, 0), time.monotonic() - since)
        return Presence(
            connected=server.connected(),
            revoked=[client for client, serial in server.roster().items() if not serial],
            awaited=sorted(awaited),
            reply_seconds=seconds,
            credentials=server.credentials and str(server.credentials.resolve()),
            paused=server.roster_trouble,
            expiring=server.admission.expiring() if server.admission else {},
        )

    def _time(self, client: int, reply: Future[bytes]) -> None:
        since = self._asked_at[client] = time.monotonic()

        def note(_: object) -> None:
            self._took[client] = time.monotonic() - since
            if self._asked_at.get(client) == since:
                del self._asked_at[client]

        reply.add_done_callback(note)

    def get_node_ids(self) -> list[int]:
        return sorted(self._admitted())

    def _admitted(self, among: Iterable[int] | None = None) -> dict[int, Link]:
        """Waits while the roster cannot be read, since the change that spoilt it may be a revocation."""
        deadline, paused = time.monotonic() + self._patience, False
        while True:
            links = self.server.links(among)
            if not (trouble := self.server.roster_trouble):
                return links
            if time.monotonic() > deadline:
                raise HedgerowError(f"{trouble}. Restore the roster, and continue the run with --resume")
            if not paused:
                log.warning("%s; the rounds pause for up to %g s, until it can be read", trouble, self._patience)
            paused = True
            time.sleep(0.1)

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        owed = self._ask(kind, requests, timeout)
        deadline, unanswered = max((each.deadline for each in owed.values()), default=0), [*owed.values()]
        # In slices: a signal that lands just as a wait begins, or on another thread, does not end that wait.
        while unanswered and (left := deadline - time.monotonic()) > 0:
            wait([each.reply for each in unanswered], min(left, 0.1))
            unanswered = [each for each in unanswered if not each.reply.done()]
            self._allocator.trim()
        # Taken out, so that each reply's bytes are freed once it is decoded.
        answers = {client: owed.pop(client).answer() for client in list(owed)}
        return {client: answer for client, answer in answers.items() if answer is not None}

    def send(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> None:
        owed = self._ask(kind, requests, timeout)
        self._owed |= owed
        self._unreachable |= requests.keys() - owed.keys()
        for each in owed.values():
            each.reply.add_done_callback(lambda _: self._arrival.set())

    def receive(self, seconds: float) -> dict[int, Answer | None]:
        deadline = time.monotonic() + seconds
        while True:
            self._arrival.clear()
            now = time.monotonic()
            ended = [client for client, each in self._owed.items() if each.reply.done() or each.deadline <= now]
            if ended or self._unreachable or now >= deadline:
                break
            self._arrival.wait(min(deadline - now, 0.1))
        self._allocator.trim()
        answers: dict[int, Answer | None] = dict.fromkeys(self._unreachable, NOT_CONNECTED)
        self._unreachable.clear()
        # A reply may have waited here since before its client was revoked.
        roster = self.server.roster()
        for client in ended:
            owed = self._owed.pop(client)
            answers[client] = _REVOKED if roster and not roster.get(client) else owed.answer()
        return answers

    def _ask(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, _Owed]:
        links, timeout = self._admitted(requests), math.inf if timeout is None else timeout
        # Clients usually share one request, which is then encoded once.
        distinct = {id(content): content for content in requests.values()}
        encoded = {key: _encode(kind, content) for key, content in distinct.items()}
        keys = {key: list(content.array_records.get(protocol.ARRAYS, {})) for key, content in distinct.items()}
        owed, deadline = {}, time.monotonic() + timeout
        for client, content in requests.items():
            if link := links.get(client):
                owed[client] = _Owed(link, link.ask(encoded[id(content)]), kind, keys[id(content)], timeout, deadline)
                if kind == protocol.TRAIN:
                    self._time(client, owed[client].reply)
        return owed

    def dismiss(self, linger: bool = False) -> None:
        """Tell the clients that the run is over. `linger` leaves time for a fleet, or for a long request to pass."""
        started, links = time.monotonic(), list(self.server.links(with_newcomers=True).values())
        for link in links:
            link.dismiss()
        while links := [link for link in links if not link.verdict]:
            waited, is_busy = time.monotonic() - started, any(link.is_busy for link in links)
            if waited > (_LINGER_SECONDS if linger and is_busy else _FAREWELL_SECONDS):
                return
            time.sleep(0.005)


@contextmanager
def listening(
    loop: RoundLoop, address: Address, credentials: Path | None, insecure: bool = False, open_since: str | None = None
) -> Iterator[StreamGrid]:
    """Clients are dismissed if the block ends well, and otherwise left waiting for a restart."""
    plan = loop.plan
    values = plan.layout.size * plan.config.per_round
    if plan.device.type == "cpu":
        # Before any client is kept waiting by it.
        load_compiler(values)
    server = StreamServer(
        *(address, plan.config.clients, largest_reply(plan), credentials, insecure),
        briefing=lambda clients: briefing(with_clients(plan, clients)),
        run=loop.directory.path if plan.deployed else None,
        open_since=open_since,
    )
    try:
        grid = StreamGrid(server, 4 * values, plan.config.join_timeout)
        yield grid
        grid.dismiss(linger=plan.deployed)
    finally:
        server.stop()


def with_clients(plan: Plan, clients: int) -> Plan:
    return replace(plan, config=plan.config.model_copy(update={"clients": clients}))


def _encode(kind: str, content: RecordDict) -> bytes:
    arrays = {key: array.data for key, array in content.array_records.get(protocol.ARRAYS, {}).items()}
    return wire.encode_request(wire.Request(kind, arrays, dict(content.config_records[protocol.CONFIG])))


def _decode(kind: str, content: bytes, keys: Sequence[str]) -> Answer:
    response = wire.decode_response(kind, content)
    if response.error is not None:
        return Error(0, response.error)
    numbers = {key: value for key, value in response.values.items() if type(value) in (int, float)}
    answer = RecordDict({protocol.METRICS: MetricRecord(numbers)})
    if kind == protocol.TRAIN:
        keys = () if protocol.PAYLOAD in response.values else keys
        if len(response.tensors) != len(keys):
            return Error(0, f"it sent {len(response.tensors)} arrays, not {len(keys)}")
        # Screening reads the type and the shape from the bytes themselves.
        arrays = {key: Array("", (), "numpy.ndarray", data) for key, data in zip(keys, response.tensors, strict=True)}
        answer[protocol.ARRAYS] = ArrayRecord(arrays)
        beside = {key: response.values[key] for key in (protocol.KIND, *protocol.ATTACHMENTS) if key in response.values}
        answer[protocol.CONFIG] = ConfigRecord(beside)
    return answer

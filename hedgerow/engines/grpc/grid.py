"""Exchanging requests and replies with the clients on the gRPC stream."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path

import grpc
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, MetricRecord, RecordDict

from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError
from hedgerow.experiment.plan import Plan
from hedgerow.flower.messages import Answer
from hedgerow.numerics.columns import load_compiler
from hedgerow.runs.heartbeat import Presence
from hedgerow.server.relay import RelayGrid
from hedgerow.server.requests import largest_reply

from . import wire
from .addresses import Address
from .allocator import Allocator
from .link import Link
from .server import GREETING_SECONDS, StreamServer

log = logging.getLogger(__name__)


class StreamGrid(RelayGrid):
    def __init__(self, server: StreamServer, round_bytes: int = 0, patience: float = math.inf) -> None:
        """`patience` is how many seconds the rounds may pause for a roster that cannot be read."""
        self.server, self._allocator, self._patience = server, Allocator(round_bytes), patience
        self._asked_at: dict[int, float] = {}
        self._took: dict[int, float] = {}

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

    def _admitted(self) -> dict[int, Link]:
        """Waits while the roster cannot be read, since the change that spoilt it may be a revocation."""
        deadline, paused = time.monotonic() + self._patience, False
        while True:
            links = self.server.links()
            if not (trouble := self.server.roster_trouble):
                return links
            if time.monotonic() > deadline:
                raise HedgerowError(f"{trouble}. Restore the roster, and continue the run with --resume")
            if not paused:
                log.warning("%s; the rounds pause for up to %g s, until it can be read", trouble, self._patience)
            paused = True
            time.sleep(0.1)

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        links = self._admitted()
        replies = self._ask(kind, requests, links)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        # In slices: a signal that lands just as a wait begins, or on another thread, does not end that wait.
        while (left := deadline - time.monotonic()) > 0 and wait(replies.values(), min(left, 0.1)).not_done:
            self._allocator.trim()
        self._allocator.trim()
        answers: dict[int, Answer] = {}
        for client in list(replies):
            # Taken out, so that each reply's bytes are freed once it is decoded.
            if not (reply := replies.pop(client)).done():
                # Closed, so that its late reply cannot pass for the next round's. It may connect again.
                links[client].close(grpc.StatusCode.DEADLINE_EXCEEDED, f"no reply within {timeout:g} s")
            elif failure := reply.exception():
                answers[client] = Error(0, str(failure))
            else:
                keys = list(requests[client].array_records.get(protocol.ARRAYS, {}))
                answers[client] = _decode(kind, reply.result(), keys)
        return answers

    def _ask(
        self, kind: str, requests: Mapping[int, RecordDict], links: Mapping[int, Link]
    ) -> dict[int, Future[bytes]]:
        # Clients usually share one request, which is then encoded once.
        distinct = {id(content): content for content in requests.values()}
        encoded = {key: _encode(kind, content) for key, content in distinct.items()}
        replies = {c: links[c].ask(encoded[id(content)]) for c, content in requests.items() if c in links}
        for client, reply in replies.items() if kind == protocol.TRAIN else ():
            self._time(client, reply)
        return replies

    def dismiss(self) -> None:
        """Tell the clients that the run is over."""
        farewell = wire.encode_request(wire.Request(wire.DISMISS))
        wait([link.ask(farewell) for link in self.server.links().values()], GREETING_SECONDS)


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

"""A grid on which one request may take several messages."""

import time
from collections import defaultdict
from collections.abc import Generator, Mapping
from typing import NamedTuple

from flwr.app import RecordDict

from hedgerow.flower.messages import Answer
from hedgerow.runs.heartbeat import Presence
from hedgerow.server.relay import RelayGrid

Conversation = Generator[tuple[str, RecordDict], Answer | None, Answer | None]
"""Yields each kind and request, is sent its answer or None for a timeout, and returns the answer that counts."""
_Batches = dict[tuple[str, float | None], dict[int, RecordDict]]


class _Talk(NamedTuple):
    conversation: Conversation
    deadline: float | None


class ConversingGrid(RelayGrid):
    """Write `converse`. It serves both waiting and not waiting, and all of its messages share the one timeout."""

    def __init__(self, inner: RelayGrid) -> None:
        self.inner = inner
        self._talks: dict[int, _Talk] = {}

    def converse(self, client: int, kind: str, request: RecordDict) -> Conversation:
        raise NotImplementedError

    def get_node_ids(self) -> list[int]:
        return list(self.inner.get_node_ids())

    def presence(self) -> Presence | None:
        return self.inner.presence()

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        talks, ended = self._begin(kind, requests, timeout), dict[int, Answer | None]()
        heard: dict[int, Answer | None] = dict.fromkeys(talks)
        while batches := _advance(talks, heard, ended):
            heard = {}
            for (next_kind, deadline), batch in batches.items():
                heard |= dict.fromkeys(batch) | self.inner.exchange(next_kind, batch, _left(deadline, timeout))
        return {client: answer for client in requests if (answer := ended[client]) is not None}

    def send(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> None:
        self._talks |= self._begin(kind, requests, timeout)
        self._go_on(dict.fromkeys(requests), timeout)

    def receive(self, seconds: float) -> dict[int, Answer | None]:
        return self._go_on(self.inner.receive(seconds), None)

    def _begin(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, _Talk]:
        deadline = timeout and time.monotonic() + timeout
        return {client: _Talk(self.converse(client, kind, request), deadline) for client, request in requests.items()}

    def _go_on(self, heard: Mapping[int, Answer | None], timeout: float | None) -> dict[int, Answer | None]:
        ended: dict[int, Answer | None] = {}
        for (kind, deadline), batch in _advance(self._talks, heard, ended).items():
            self.inner.send(kind, batch, _left(deadline, timeout))
        return ended


def _advance(talks: dict[int, _Talk], heard: Mapping[int, Answer | None], ended: dict[int, Answer | None]) -> _Batches:
    """What to send next. Each conversation that is over moves from `talks` to `ended`."""
    batches: _Batches = defaultdict(dict)
    for client, answer in heard.items():
        try:
            kind, request = talks[client].conversation.send(answer)
            batches[kind, talks[client].deadline][client] = request
        except StopIteration as end:
            ended[client] = end.value
            del talks[client]
    return batches


def _left(deadline: float | None, timeout: float | None) -> float | None:
    """To the tenth of a second, as a timeout's message quotes it."""
    return deadline and min(max(round(deadline - time.monotonic(), 1), 1), timeout or float("inf"))

"""Flower's runtimes give nodes random ids. This Grid calls each by its client id instead."""

import logging
import time
from collections.abc import Mapping

from flwr.app import Error, RecordDict

from hedgerow.common import protocol
from hedgerow.common.errors import excerpt
from hedgerow.flower.messages import Answer
from hedgerow.server.relay import NOT_CONNECTED, RelayGrid, query

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30


class ClientIdGrid(RelayGrid):
    def __init__(self, inner: RelayGrid, clients: int, timeout: float) -> None:
        self.inner, self.clients, self.timeout = inner, clients, timeout
        self._claims: dict[int, int] = {}
        self._ask_again_at: dict[int, float] = {}
        self._nodes: dict[int, int] = {}
        self._unsent: list[int] = []

    def get_node_ids(self) -> list[int]:
        online = set(self.inner.get_node_ids())
        now = time.monotonic()
        newcomers = sorted(node for node in online - self._claims.keys() if self._ask_again_at.get(node, 0) <= now)
        answers = self.inner.exchange(protocol.QUERY, dict.fromkeys(newcomers, query()), self.timeout)
        for node in newcomers:
            if (client := self._claim(node, answers.get(node))) is not None:
                self._claims[node] = client
            else:
                # Asking a silent node costs a timeout, so it is asked less often than one that failed.
                self._ask_again_at[node] = time.monotonic() + (_RETRY_SECONDS if node in answers else 4 * self.timeout)
        # The earliest claimant that is still online holds the seat.
        self._nodes = {c: node for node, c in reversed(self._claims.items()) if node in online}
        for node in newcomers:
            if (client := self._claims.get(node)) is not None and self._nodes[client] != node:
                log.warning("node %d is left out: another node is already client %d", node, client)
        return sorted(self._nodes)

    def _claim(self, node: int, answer: Answer | None) -> int | None:
        if isinstance(answer, RecordDict):
            client = answer.metric_records.get(protocol.METRICS, {}).get(protocol.CLIENT)
            if isinstance(client, int) and 0 <= client < self.clients:
                return client
            reason = f"it claims client id {excerpt(client, 20)}, in a run of {self.clients} clients"
        else:
            reason = excerpt(answer.reason, 500) if isinstance(answer, Error) else "no reply"
        log.warning("node %d is left out: %s", node, reason)
        return None

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        clients = {self._nodes[client]: client for client in requests if client in self._nodes}
        answers = self.inner.exchange(kind, {node: requests[client] for node, client in clients.items()}, timeout)
        return {clients[node]: answer for node, answer in answers.items()}

    def send(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> None:
        self._unsent += requests.keys() - self._nodes.keys()
        self.inner.send(kind, {self._nodes[c]: request for c, request in requests.items() if c in self._nodes}, timeout)

    def receive(self, seconds: float) -> dict[int, Answer | None]:
        unsent, self._unsent = self._unsent, []
        answers = {self._claims[node]: answer for node, answer in self.inner.receive(seconds).items()}
        return answers | dict.fromkeys(unsent, NOT_CONNECTED)

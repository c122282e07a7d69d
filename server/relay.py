"""How the server reaches other processes: a request for each node, and the answers that come in time."""

import math
import time
from collections.abc import Iterable, Mapping

from flwr.app import ConfigRecord, Error, RecordDict
from flwr.serverapp import Grid

from hedgerow.common import protocol
from hedgerow.flower.messages import Answer, answer_in, match_replies, new_message
from hedgerow.flower.versions import require_server
from hedgerow.runs.heartbeat import Presence

# Every networked engine imports this module.
require_server()

_PULL_SECONDS = 0.02
NOT_CONNECTED = Error(0, "not connected")


class RelayGrid:
    def get_node_ids(self) -> Iterable[int]:
        raise NotImplementedError

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        """Send each node its request, and return the answers that come in time."""
        raise NotImplementedError

    def send(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> None:
        """The first half of `exchange`, which returns at once. None of these nodes owes an answer."""
        raise NotImplementedError

    def receive(self, seconds: float) -> dict[int, Answer | None]:
        """The answers to `send` that have come, each once, or None for a timeout. It waits if there are none."""
        raise NotImplementedError

    def presence(self) -> Presence | None:
        """Who is there now, if another thread can ask that without sending anything."""
        return None


class FlowerGrid(RelayGrid):
    """The nodes of one of Flower's runtimes."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._sent: dict[str, tuple[int, float]] = {}
        """The node and the deadline of each message that awaits its reply."""
        self._unsent: list[int] = []

    def get_node_ids(self) -> Iterable[int]:
        return self.grid.get_node_ids()

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        messages = [new_message(content, node, kind, timeout) for node, content in requests.items()]
        replies = match_replies(messages, self.grid.send_and_receive(messages, timeout=timeout) if messages else [])
        return {node: answer_in(own[0]) for node, own in sorted(replies.items()) if len(own) == 1}

    def send(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> None:
        for node, content in requests.items():
            # One at a time, since Flower leaves out the id of a message that it refuses.
            if number := next(iter(self.grid.push_messages([new_message(content, node, kind, timeout)])), None):
                self._sent[number] = node, time.monotonic() + (timeout or math.inf)
            else:
                self._unsent.append(node)

    def receive(self, seconds: float) -> dict[int, Answer | None]:
        answers: dict[int, Answer | None] = dict.fromkeys(self._unsent, NOT_CONNECTED)
        self._unsent = []
        for reply in self.grid.pull_messages(list(self._sent)) if self._sent else ():
            if sent := self._sent.pop(reply.metadata.reply_to_message_id, None):
                answers[sent[0]] = answer_in(reply)
        for number in [number for number, (_, deadline) in self._sent.items() if deadline < time.monotonic()]:
            answers[self._sent.pop(number)[0]] = None
        time.sleep(0 if answers else min(seconds, _PULL_SECONDS))
        return answers


def query(config: Mapping[str, str | int | bytes] | None = None) -> RecordDict:
    return RecordDict({protocol.CONFIG: ConfigRecord({protocol.PROTOCOL: protocol.VERSION, **(config or {})})})

"""The base of Hedgerow's Grids, whose node ids are client ids."""

from collections.abc import Iterable, Mapping

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from hedgerow.common import protocol
from hedgerow.flower.messages import Answer, answer_in, match_replies, new_message, number
from hedgerow.flower.versions import require_server
from hedgerow.runs.heartbeat import Presence

# Every networked engine imports this module, and another Flower may lack the next name.
require_server()
from flwr.supercore.run import Run  # noqa: E402


class RelayGrid(Grid):
    """Flower's `Grid` interface, from `get_node_ids` and `exchange` alone."""

    def __init__(self) -> None:
        self._run = Run.create_empty(run_id=0)
        self._mailbox: dict[str, Message] = {}

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        """Send each node its request, and return the answers that come in time."""
        raise NotImplementedError

    def presence(self) -> Presence | None:
        """Who is there now, if another thread can ask that without sending anything."""
        return None

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        by_kind: dict[str, dict[int, Message]] = {}
        for message in messages:
            number(message)
            by_kind.setdefault(message.metadata.message_type, {})[message.metadata.dst_node_id] = message
        return [
            Message(answer, reply_to=asked[node])  # pyright: ignore[reportCallIssue, reportArgumentType]
            for kind, asked in by_kind.items()
            for node, answer in self.exchange(kind, {n: m.content for n, m in asked.items()}, timeout).items()
        ]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        self._mailbox |= {reply.metadata.reply_to_message_id: reply for reply in self.send_and_receive(messages)}
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._mailbox.pop(request) for request in message_ids if request in self._mailbox]

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return new_message(content, dst_node_id, message_type, ttl)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run


def exchange(grid: Grid, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
    """`RelayGrid.exchange`, on any Grid."""
    if isinstance(grid, RelayGrid):
        return grid.exchange(kind, requests, timeout)
    messages = [new_message(content, node, kind, timeout) for node, content in requests.items()]
    replies = match_replies(messages, grid.send_and_receive(messages, timeout=timeout) if messages else [])
    return {node: answer_in(own[0]) for node, own in sorted(replies.items()) if len(own) == 1}


def query(config: Mapping[str, str | int | bytes] | None = None) -> RecordDict:
    return RecordDict({protocol.CONFIG: ConfigRecord({protocol.PROTOCOL: protocol.VERSION, **(config or {})})})

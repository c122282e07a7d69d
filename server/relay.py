"""How the server reaches other processes: a request for each node, and the answers that come in time."""

from collections.abc import Iterable, Mapping

from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid

from hedgerow.common import protocol
from hedgerow.flower.messages import Answer, answer_in, match_replies, new_message
from hedgerow.flower.versions import require_server
from hedgerow.runs.heartbeat import Presence

# Every networked engine imports this module.
require_server()


class RelayGrid:
    def get_node_ids(self) -> Iterable[int]:
        raise NotImplementedError

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        """Send each node its request, and return the answers that come in time."""
        raise NotImplementedError

    def presence(self) -> Presence | None:
        """Who is there now, if another thread can ask that without sending anything."""
        return None


class FlowerGrid(RelayGrid):
    """The nodes of one of Flower's runtimes."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def get_node_ids(self) -> Iterable[int]:
        return self.grid.get_node_ids()

    def exchange(self, kind: str, requests: Mapping[int, RecordDict], timeout: float | None) -> dict[int, Answer]:
        messages = [new_message(content, node, kind, timeout) for node, content in requests.items()]
        replies = match_replies(messages, self.grid.send_and_receive(messages, timeout=timeout) if messages else [])
        return {node: answer_in(own[0]) for node, own in sorted(replies.items()) if len(own) == 1}


def query(config: Mapping[str, str | int | bytes] | None = None) -> RecordDict:
    return RecordDict({protocol.CONFIG: ConfigRecord({protocol.PROTOCOL: protocol.VERSION, **(config or {})})})

"""Building Flower messages, inside Flower's runtimes or not, and matching replies to them."""

import time
from collections.abc import Iterable, Sequence

from flwr.app import Error, Message, Metadata, RecordDict

_TIME_TO_LIVE = 12 * 3600

Answer = RecordDict | Error


def new_message(content: RecordDict, node: int, message_type: str, timeout: float | None = None) -> Message:
    """It expires with `timeout`, so that a slow node is not given a round that has ended."""
    lifetime = timeout or _TIME_TO_LIVE
    try:
        return Message(content, dst_node_id=node, message_type=message_type, ttl=lifetime)
    except RuntimeError:  # Newer Flowers take the sender from their runtime, and here there is none.
        metadata = Metadata(0, "", 0, node, "", "", time.time(), lifetime, message_type)
        return Message(content=content, metadata=metadata)  # pyright: ignore[reportCallIssue]


def expire_after(timeout: float | None, requests: list[Message]) -> None:
    """The same for a strategy's requests, unless it chose their lifetime itself."""
    for request in requests:
        if timeout and request.metadata.ttl == _TIME_TO_LIVE:
            request.metadata.ttl = timeout


def match_replies(requests: Sequence[Message] | None, replies: Iterable[Message]) -> dict[int, list[Message]]:
    """The replies of each node that was asked, in order of arrival, and then the silent nodes.

    A sender can forge its node id, so a reply belongs to the node whose request it answers. It is matched by sender
    only if the requests are unknown, or no Grid has numbered them.
    """
    asked = {request.metadata.message_id: request.metadata.dst_node_id for request in requests or ()}
    nodes = {request.metadata.dst_node_id for request in requests or ()}
    by_sender, matched = requests is None or "" in asked, {}
    for reply in replies:
        node = reply.metadata.src_node_id if by_sender else asked.get(reply.metadata.reply_to_message_id)
        if requests is None or node in nodes:
            matched.setdefault(node, []).append(reply)
    return matched | {node: [] for node in sorted(nodes - matched.keys())}


def answer_in(reply: Message) -> Answer:
    return reply.error if reply.has_error() else reply.content

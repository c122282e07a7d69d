"""Building Flower messages anywhere, inside Flower's runtimes or not."""

import time
import uuid

from flwr.app import Message, Metadata, RecordDict

_TIME_TO_LIVE = 12 * 3600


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


def number(message: Message) -> str:
    """Give a message its id, as a Grid does on sending it. There is no public way, so only our own Grids do this."""
    message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
    return message.metadata.message_id

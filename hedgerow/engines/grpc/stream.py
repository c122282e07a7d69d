"""The client's end of Flower's gRPC stream."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from hedgerow.common import protocol

from . import liveness, wire
from .addresses import Address
from .certificates import SERVER_NAME
from .credentials import Credential
from .proxies import proxy_for


class LinkDead(Exception):
    """The server has gone silent while a reply was leaving."""


def open_channel(address: Address, credential: Credential | None, api: Any = grpc) -> grpc.Channel:
    """`api` may be grpc.aio."""
    proxy = proxy_for(address)
    options = [
        ("grpc.max_receive_message_length", protocol.MAX_REQUEST_BYTES),
        # Each attempt really connects, instead of inheriting an earlier one's back-off.
        ("grpc.use_local_subchannel_pool", 1),
        # A fast link that is far away needs much in transit.
        ("grpc.http2.lookahead_bytes", 2**22),
        ("grpc.http_proxy", proxy.url) if proxy else ("grpc.enable_http_proxy", 0),
        *liveness.channel_options(server=False),
    ]
    if credential is None:
        return api.insecure_channel(str(address), options)
    pems = (credential.authority, credential.key, credential.certificate)
    tls = grpc.ssl_channel_credentials(*(pem.encode() for pem in pems))
    return api.secure_channel(str(address), tls, [*options, ("grpc.ssl_target_name_override", SERVER_NAME)])


class Outbox:
    """What the client sends. While `beating`, it fills each pause with a beat."""

    def __init__(self) -> None:
        self.beating = self.sending = False
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()

    def put(self, message: bytes | None) -> None:
        """None ends the stream."""
        self._queue.put(message)

    def __iter__(self) -> Iterator[bytes]:
        while True:
            try:
                message = self._queue.get(timeout=liveness.beat_seconds())
            except Empty:
                if self.beating:
                    yield wire.BEAT
                continue
            if message is None:
                return
            self.sending = len(message) > liveness.ANNOUNCED_BYTES
            yield message
            self.sending = False


@contextmanager
def open_stream(address: Address, credential: Credential | None) -> Iterator[tuple[Iterator[bytes], Outbox]]:
    """The server's messages, and a queue for the client's."""
    outbox, channel = Outbox(), open_channel(address, credential)
    try:
        yield channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(iter(outbox)), outbox
    finally:
        outbox.put(None)
        # Closing waits for a write, which on a dead link lasts until the system gives up.
        closing = threading.Thread(target=channel.close, daemon=True)
        closing.start()
        closing.join(0.1 if outbox.sending else 1)


class Conversation:
    """Requests and replies on a stream, with the beats and notices taken care of."""

    def __init__(self, incoming: Iterator[bytes], outbox: Outbox) -> None:
        self.beats = False
        """Whether the server knows beats and notices. Older ones do not."""
        self._incoming, self._outbox, self._heard_at = incoming, outbox, time.monotonic()
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._room = threading.Semaphore(2)
        # Beats must be heard while the client trains too.
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self) -> "Conversation":
        return self

    def __exit__(self, *_: object) -> None:
        self._room.release(2**16)

    def __iter__(self) -> Iterator[bytes]:
        while True:
            if self.beats and self._outbox.sending and liveness.is_dead(time.monotonic() - self._heard_at):
                raise LinkDead
            with suppress(Empty):
                if (content := self._inbox.get(timeout=liveness.beat_seconds() / 2)) is None:
                    return
                if isinstance(content, grpc.RpcError):
                    raise content
                self._room.release()
                yield content

    def reply(self, content: bytes) -> None:
        self._outbox.beating = False
        if self.beats and len(content) > liveness.ANNOUNCED_BYTES:
            self._outbox.put(wire.NOTICE)
        self._outbox.put(content)

    def withdraw(self, last_reply: bytes) -> None:
        """End the stream, and wait until the server has read the reason."""
        self.reply(last_reply)
        self._outbox.put(None)
        with suppress(grpc.RpcError, LinkDead):
            next(iter(self), None)

    def _listen(self) -> None:
        try:
            for content in self._incoming:
                self._heard_at = time.monotonic()
                if content == wire.BEAT:
                    continue
                self._outbox.beating = self.beats
                if content == wire.NOTICE:
                    self._outbox.put(wire.BEAT)
                    continue
                if content == wire.FAREWELL:
                    # The server need not wait for a client that is still training.
                    self._outbox.put(None)
                self._room.acquire()
                self._inbox.put(content)
        except grpc.RpcError as error:
            self._inbox.put(error)
        self._inbox.put(None)

"""The server's end of one client's stream."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from queue import SimpleQueue

import grpc

_SEND_GRACE_SECONDS = 0.2


class LinkClosed(Exception):
    """Why a request got no reply."""


class Link:
    """Takes exactly one reply for each request. Flower's own servicer would buffer whatever a client sent."""

    def __init__(self, incoming: Iterator[bytes], context: grpc.ServicerContext, serial: str | None) -> None:
        self.serial = serial
        self.verdict: tuple[grpc.StatusCode, str] | None = None
        self._incoming, self._context = incoming, context
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._awaited: Future[bytes] | None = None
        self._sent = threading.Event()
        self._sent.set()
        self._lock = threading.Lock()

    def ask(self, request: bytes) -> Future[bytes]:
        reply: Future[bytes] = Future()
        if not self._outbox.empty():
            # The last request was answered, yet has not left. More would pile up behind it.
            self.close(grpc.StatusCode.FAILED_PRECONDITION, "it replied without reading the request")
        with self._lock:
            if self.verdict:
                reply.set_exception(LinkClosed(self.verdict[1]))
            else:
                self._awaited = reply
                self._outbox.put(request)
        return reply

    def close(self, code: grpc.StatusCode, reason: str) -> None:
        with self._lock:
            if self.verdict:
                return
            self.verdict = code, reason
            awaited, self._awaited = self._awaited, None
            self._outbox.put(None)
        if awaited:
            awaited.set_exception(LinkClosed(reason))
        if not self._sent.wait(_SEND_GRACE_SECONDS):
            # A status would queue for ever behind a request that the client is not reading.
            self._context.cancel()

    def outgoing(self) -> Iterator[bytes]:
        """The requests, until the link closes."""
        threading.Thread(target=self._read, daemon=True).start()
        while request := self._outbox.get():
            with self._lock:
                if self.verdict:
                    return
                self._sent.clear()
            yield request
            self._sent.set()

    def _read(self) -> None:
        try:
            for content in self._incoming:
                with self._lock:
                    awaited, self._awaited = self._awaited, None
                if awaited is None:
                    self.close(grpc.StatusCode.FAILED_PRECONDITION, "it sent without being asked")
                    return
                awaited.set_result(content)
                # These names would keep the reply in memory until the next one.
                del awaited, content
        except grpc.RpcError:
            pass
        # gRPC does not tell a server which of the two it was.
        self.close(grpc.StatusCode.UNAVAILABLE, "its stream broke, or its reply was over the size limit")

"""The server's end of one client's stream."""

import asyncio
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import grpc

from . import liveness, wire
from .pacing import Pacer

# gRPC does not tell a server which it was.
_BROKEN = "its stream broke or went dead, or its reply was over the size limit"
_SPARE_BEATS = 10


class LinkClosed(Exception):
    """Why a request got no reply."""


@dataclass
class Pacing:
    """Shared by a server's links."""

    reply_bytes: int
    downloads: Pacer = field(default_factory=Pacer)
    uploads: Pacer = field(default_factory=Pacer)


class Link:
    """Takes exactly one reply for each request. Flower's own servicer would buffer whatever a client sent.

    It is made and `run` in the server's event loop. Its other methods are for any thread.
    """

    def __init__(self, context: Any, pacing: Pacing) -> None:
        self.verdict: tuple[grpc.StatusCode, str] | None = None
        self.beats = False
        """Whether the client knows beats and notices. Older ones do not."""
        self.opened_at = self.closed_at = self._heard_at = time.monotonic()
        self._context, self._pacing, self._loop = context, pacing, asyncio.get_running_loop()
        self._unsent: deque[tuple[bytes, Future[bytes]]] = deque()
        self._awaited: Future[bytes] | None = None
        self.is_dismissed = self._is_told = self._sending = False
        self._beats_taken = 0
        self._changed, self._lock = asyncio.Event(), threading.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._awaited or self._unsent) or (self.is_dismissed and not self._is_told)

    @property
    def is_dead(self) -> bool:
        """What gRPC's pings cannot find."""
        return self.beats and self._sending and liveness.is_dead(time.monotonic() - self._heard_at)

    def ask(self, request: bytes) -> Future[bytes]:
        """The request leaves once those before it have been answered."""
        reply: Future[bytes] = Future()
        with self._lock:
            if self.verdict:
                reply.set_exception(LinkClosed(self.verdict[1]))
            else:
                self._unsent.append((request, reply))
        self._wake()
        return reply

    def dismiss(self) -> None:
        """Say that the run is over, even to a client that owes a reply. The client then ends the stream."""
        self.is_dismissed = True
        self._wake()

    def close(self, code: grpc.StatusCode, reason: str) -> None:
        with self._lock:
            if self.verdict:
                return
            self.closed_at, self.verdict = time.monotonic(), (code, reason)
            owed = [self._awaited, *(reply for _, reply in self._unsent)]
            self._awaited = None
            self._unsent.clear()
        self._wake()
        for reply in filter(None, owed):
            reply.set_exception(LinkClosed(reason))

    async def run(self) -> None:
        """Until the link closes. It then has a verdict."""
        reading = asyncio.create_task(self._read())
        try:
            with suppress(grpc.aio.BaseError):
                await self._write()
        finally:
            self.close(grpc.StatusCode.UNAVAILABLE, _BROKEN)
            reading.cancel()

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._changed.set)

    async def _wait(self, seconds: float | None = None) -> bool:
        """Whether something changed in that time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        changed = self._changed.is_set()
        self._changed.clear()
        return changed

    async def _write(self) -> None:
        while not (self.verdict or self.is_dismissed):
            if self._unsent and not self._awaited:
                await self._send_next()
            elif not await self._wait(liveness.beat_seconds() if self._awaited and self.beats else None):
                await self._context.write(wire.BEAT)
        if not self.verdict:
            await self._context.write(wire.FAREWELL)
            self._is_told = True
        while not self.verdict:
            await self._wait()

    async def _send_next(self) -> None:
        with self._lock:
            size = len(self._unsent[0][0]) if self._unsent else 0
        async with self._pacing.downloads.turn(size):
            if self.beats and size > liveness.ANNOUNCED_BYTES:
                lately = time.monotonic() - liveness.beat_seconds()
                await self._context.write(wire.NOTICE)
                # A long write to a link that has died since its last ping would stop the next one.
                while not self.verdict and self._heard_at < lately:
                    await self._wait()
            with self._lock:
                if self.verdict:
                    return
                request, self._awaited = self._unsent.popleft()
            self._sending = size > liveness.ANNOUNCED_BYTES
            await self._context.write(request)
            self._sending = False

    async def _read(self) -> None:
        with suppress(grpc.aio.BaseError):
            while not self.verdict and isinstance(content := await self._next_message(), bytes):
                self._heard_at = time.monotonic()
                self._changed.set()
                self._take(content)
                # This name would keep the reply in memory until the next one.
                del content
        self.close(grpc.StatusCode.UNAVAILABLE, "the run ended" if self.is_dismissed else _BROKEN)

    async def _next_message(self) -> Any:
        if (content := await self._context.read()) != wire.NOTICE or not self._awaited:
            return content
        # Until it is read, flow control keeps all but the start of the reply with the client.
        async with self._pacing.uploads.turn(self._pacing.reply_bytes):
            return await self._context.read()

    def _take(self, content: bytes) -> None:
        if self.beats and content == wire.BEAT:
            self._beats_taken += 1
            due = (time.monotonic() - self.opened_at) / liveness.beat_seconds()
            if self._beats_taken <= _SPARE_BEATS + 2 * due:
                return
        else:
            with self._lock:
                awaited, self._awaited = self._awaited, None
            if awaited:
                # Each request earns the beat that answers its notice.
                self._beats_taken -= 1
                awaited.set_result(content)
                return
        self.close(grpc.StatusCode.FAILED_PRECONDITION, "it sent without being asked")

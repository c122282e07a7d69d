"""Listening on Flower's gRPC stream, and deciding who is let in."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import grpc

from hedgerow import __version__
from hedgerow.common import protocol
from hedgerow.common.errors import InputError, excerpt, listing
from hedgerow.runs.event_log import log_event, timestamp

from . import liveness, wire
from .accounts import strangers_at
from .addresses import Address
from .admission import Admission, Identity
from .certificates import DAY
from .credentials import Roster
from .link import Link, Pacing
from .renewing import renew
from .sockets import connection_limit, hang_up, peer_address

log = logging.getLogger(__name__)
T = TypeVar("T")

GREETING_SECONDS = 20
_SPARE_CONNECTIONS = 2048
_SWEEP_SECONDS = 0.5
_STATUS_GRACE_SECONDS = 1
_RENEWALS_A_SWEEP = 50
FLEET_FROM = 500
# Each connection keeps its buffers between rounds. Small ones save a quarter of its memory, for more system calls.
_FLEET_OPTIONS = [
    ("grpc.experimental.tcp_max_read_buffer_size", 8192),
    ("grpc.tsi.max_frame_size", 4096),
    ("grpc.enable_channelz", 0),
]
_GREETING = wire.encode_request(
    wire.Request(protocol.QUERY, config={protocol.PROTOCOL: protocol.VERSION, wire.BEATS: True})
)


@dataclass(eq=False)
class _Guest:
    link: Link
    peer: Address
    identity: Identity | None
    client: int | None = None
    greeted: bool = False
    renews_from: float = float("inf")
    """When a renewal may next be offered."""


class StreamServer:
    """With credentials, TLS refuses strangers before any of our code runs, and a certificate is the client's id.

    Without them, a server on loopback admits the processes of its own account, or anyone's if it is `insecure`.
    All streams share one thread's event loop, and the rounds are played outside it.
    """

    def __init__(
        self,
        address: Address,
        clients: int,
        reply_bytes: int,
        credentials: Path | None,
        insecure: bool = False,
        *,
        briefing: Callable[[int], Mapping[str, str]] = lambda clients: {},
        run: Path | None = None,
        open_since: str | None = None,
    ) -> None:
        """A check is told the `briefing` for a number of clients, and `run` holds the log.

        Clients that were first enrolled after the time `open_since` may connect even if they have no seat yet.
        """
        self.clients, self.credentials, self.briefing, self.run = clients, credentials, briefing, run
        self.open_since = open_since
        self.own_account_only = address.is_loopback and not (credentials or insecure)
        self.admission = Admission(credentials) if credentials else None
        self._guests: set[_Guest] = set()
        self._seats: dict[int, _Guest] = {}
        self._refused_accounts: set[int] = set()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._pacing = Pacing(reply_bytes)
        self._keep_records()
        _in_loop(self._start(address, reply_bytes))
        self._sweeper = threading.Thread(target=self._keep_sweeping, daemon=True)
        self._sweeper.start()

    async def _start(self, address: Address, reply_bytes: int) -> None:
        seats = max(self.clients, len(self.roster()))
        if (connections := connection_limit(2 * seats + _SPARE_CONNECTIONS)) < self.clients:
            log.warning("the limit on open files admits only %d clients; raise it with `ulimit -n`", connections)
        handlers = {
            wire.METHOD: grpc.stream_stream_rpc_method_handler(self._join),
            wire.CHECK: grpc.stream_unary_rpc_method_handler(self._check),
        }
        service = grpc.method_handlers_generic_handler(wire.SERVICE, handlers)
        options = _options(reply_bytes, connections) + _FLEET_OPTIONS * (seats >= FLEET_FROM)
        self._server = server = grpc.aio.server(handlers=[service], options=options)
        try:
            tls = self.admission and self.admission.tls()
            port = server.add_secure_port(str(address), tls) if tls else server.add_insecure_port(str(address))
        except RuntimeError as error:
            raise InputError(
                f"cannot listen on {address}: the port is taken, or the host is not this machine"
            ) from error
        self.address = Address(address.host, port)
        await server.start()

    @property
    def roster_trouble(self) -> str | None:
        return self.admission and self.admission.trouble

    def roster(self) -> Roster:
        """As on disk now. While the file cannot be read, this is the last good one and `roster_trouble` is set."""
        # The last heartbeat comes after the stop, when throwaway credentials are gone.
        if self.admission and not self._stopped.is_set():
            self.admission.refresh()
        return self.admission.register.clients if self.admission else {}

    def expected(self) -> set[int]:
        """The seats that somebody could take."""
        roster = self.roster()
        return {client for client in range(self.clients) if roster.get(client) or not self.credentials}

    def links(self, among: Iterable[int] | None = None, *, with_newcomers: bool = False) -> dict[int, Link]:
        """The admitted clients. One whose credential has ended since is closed here.

        Newcomers were enrolled after the run's seats were counted.
        """
        self.roster()
        seated = self._seated(among)
        for guest in seated.values():
            if objection := self._objection(guest.identity):
                guest.link.close(grpc.StatusCode.PERMISSION_DENIED, objection)
        return {c: g.link for c, g in seated.items() if not g.link.verdict and (with_newcomers or c < self.clients)}

    def has_newcomers(self) -> bool:
        with self._lock:
            return max(self._seats, default=0) >= self.clients

    def connected(self) -> list[int]:
        """As `links`, but it closes none."""
        return sorted(client for client in self._seated() if client < self.clients)

    def stop(self) -> None:
        """Clients are told only that the server is away, so they wait for it to come back."""
        self._stopped.set()
        self._sweeper.join()
        for guest in self._everyone():
            guest.link.close(grpc.StatusCode.UNAVAILABLE, "the server stopped")
        _in_loop(self._server.stop(grace=1))
        self._keep_records()

    def _everyone(self) -> list[_Guest]:
        with self._lock:
            return list(self._guests)

    def _seated(self, among: Iterable[int] | None = None) -> dict[int, _Guest]:
        with self._lock:
            seats = self._seats.copy() if among is None else {client: self._seats.get(client) for client in among}
        return {client: guest for client, guest in seats.items() if guest and guest.greeted and not guest.link.verdict}

    def _objection(self, identity: Identity | None) -> str | None:
        return self.admission.objection(identity) if self.admission and identity else None

    def _record(self, event: str, client: int | None, **details: Any) -> None:
        if self.run:
            log_event(self.run, event, client=client, **details)

    def _keep_records(self) -> None:
        if self.admission:
            self.admission.keep_records(self.run)

    async def _join(self, _: object, context: Any) -> None:
        identity = await self._admit(context)
        guest = _Guest(link := Link(context, self._pacing), peer_address(context.peer()), identity)
        with self._lock:
            self._guests.add(guest)
        try:
            if identity:
                # Seated at once, so that one credential never holds two streams, even silent ones.
                self._seat(identity.client, guest)
            link.ask(_GREETING).add_done_callback(lambda reply: self._greeted(guest, reply))
            try:
                await link.run()
            finally:
                self._record_end(guest)
            assert link.verdict
            await _end(context, *link.verdict)
        finally:
            with self._lock:
                self._guests.remove(guest)

    def _record_end(self, guest: _Guest) -> None:
        if guest.link.verdict and not self._stopped.is_set() and not guest.link.is_dismissed:
            event, address = ("left", None) if guest.greeted else ("refused", str(guest.peer))
            self._record(event, guest.client, reason=guest.link.verdict[1], address=address)

    async def _check(self, _: object, context: Any) -> bytes:
        """What a site needs to test itself. Nothing is read from it, and it takes no seat."""
        if (identity := await self._admit(context)) and not self._has_seat(identity.client):
            await _end(context, grpc.StatusCode.INVALID_ARGUMENT, self._no_seat(identity.client))
        about = {protocol.PROTOCOL: protocol.VERSION, wire.RELEASE: __version__}
        briefing = self.briefing(max(self.clients, identity.client + 1 if identity else 0))
        return wire.encode_request(wire.Request(protocol.QUERY, config={**about, **briefing}))

    async def _admit(self, context: Any) -> Identity | None:
        """Ends the call of one that may not come in."""
        identity, refusal, peer = None, None, peer_address(context.peer())
        if self.admission:
            identity = Identity.of(context.auth_context()["x509_pem_cert"][0].decode())
            self.roster()
            if self.roster_trouble:
                refusal = grpc.StatusCode.UNAVAILABLE, "the server cannot read its roster just now"
            elif objection := self._objection(identity):
                refusal = grpc.StatusCode.PERMISSION_DENIED, objection
            else:
                self.admission.note(identity)
        elif self.own_account_only:
            refusal = await asyncio.to_thread(self._account_refusal, peer)
        if refusal:
            self._record("refused", identity and identity.client, reason=refusal[1], address=str(peer))
            await _end(context, *refusal)
        return identity

    def _account_refusal(self, peer: Address) -> tuple[grpc.StatusCode, str] | None:
        strangers = strangers_at(peer, facing=self.address)
        advice = "use credentials from `hedgerow enroll`, or start the server with --insecure"
        if strangers is None:
            # Worth another try: the system's table can miss a socket while others come and go.
            return grpc.StatusCode.UNAVAILABLE, f"the server cannot tell which account this is; {advice}"
        if not strangers:
            return None
        if strangers - self._refused_accounts:
            self._refused_accounts |= strangers
            log.warning("refused a client of another account (user id %s)", listing(strangers))
        return grpc.StatusCode.PERMISSION_DENIED, f"it admits only its own account's processes; {advice}"

    def _greeted(self, guest: _Guest, reply: Future[bytes]) -> None:
        if reply.exception():
            return
        response = wire.decode_response(protocol.QUERY, reply.result())
        if response.error is not None:
            guest.link.close(grpc.StatusCode.INVALID_ARGUMENT, excerpt(response.error))
        elif guest.identity is None:
            self._seat(response.values.get(protocol.CLIENT), guest)
        if not guest.link.verdict:
            guest.link.beats = response.values.get(wire.BEATS) is True
            if response.values.get(wire.RENEWS) is True:
                guest.renews_from = 0
            self._record("joined", guest.client, address=str(guest.peer))
            guest.greeted = True
            # A device may be in reach only for moments.
            self._renew_if_due(guest)

    def _has_seat(self, client: int) -> bool:
        if 0 <= client < self.clients:
            return True
        changes = self.admission.register.changes if self.admission else []
        enrolled = next((timestamp(change.at) for change in changes if client in change.clients), "")
        return self.open_since is not None and enrolled > self.open_since

    def _no_seat(self, client: object) -> str:
        return (
            f"client {excerpt(client, 20)} is not among this run's {self.clients} clients; see the server's --clients"
        )

    def _seat(self, client: object, guest: _Guest) -> None:
        if type(client) is not int or not self._has_seat(client):
            guest.link.close(grpc.StatusCode.INVALID_ARGUMENT, self._no_seat(client))
            return
        with self._lock:
            previous, self._seats[client], guest.client = self._seats.get(client), guest, client
        if previous:
            previous.link.close(grpc.StatusCode.ALREADY_EXISTS, f"another connection took its place as client {client}")

    def _renew_if_due(self, guest: _Guest) -> bool:
        admission, identity = self.admission, guest.identity
        with self._lock:
            if not (admission and identity and guest.renews_from < time.monotonic() and admission.is_due(identity)):
                return False
            guest.renews_from = time.monotonic() + min(admission.register.days * DAY / 10, 3600)

        def renewed() -> None:
            self._record("renewed", identity.client, expires=timestamp(identity.ends))

        renew(guest.link, identity, admission, renewed)
        return True

    def _keep_sweeping(self) -> None:
        while not self._stopped.wait(_SWEEP_SECONDS):
            self.roster()
            self._keep_records()
            now, stuck, renewals = time.monotonic(), set[Address](), 0
            for guest in self._everyone():
                if (link := guest.link).verdict:
                    if now - link.closed_at > _STATUS_GRACE_SECONDS:
                        stuck.add(guest.peer)
                elif not guest.greeted:
                    if now - link.opened_at > GREETING_SECONDS:
                        link.close(grpc.StatusCode.DEADLINE_EXCEEDED, "it did not answer the greeting")
                elif link.is_dead:
                    link.close(grpc.StatusCode.UNAVAILABLE, "its link went dead")
                elif renewals < _RENEWALS_A_SWEEP:
                    renewals += self._renew_if_due(guest)
            if stuck:
                hang_up(self.address.port, stuck)


async def _end(context: Any, code: grpc.StatusCode, reason: str) -> None:
    """Never returns."""
    with suppress(grpc.aio.InternalError, grpc.aio.UsageError):
        await context.abort(code, reason)
    # The client has gone, and gRPC takes this in silence.
    raise asyncio.CancelledError


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, as grpc.aio has one poller."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="hedgerow-streams", daemon=True).start()
    return loop


def _in_loop(work: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(work, _loop()).result()


def _options(reply_bytes: int, connections: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_allowed_incoming_connections", connections),
        # After a restart, a whole fleet calls at once.
        ("grpc.server.max_pending_requests", connections),
        ("grpc.server.max_pending_requests_hard_limit", connections),
        ("grpc.max_receive_message_length", reply_bytes),
        ("grpc.max_send_message_length", protocol.MAX_REQUEST_BYTES),
        # No compression, so that a small reply cannot unpack to a huge one.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        ("grpc.max_concurrent_streams", 1),
        ("grpc.server_handshake_timeout_ms", int(1000 * GREETING_SECONDS)),
        ("grpc.max_connection_idle_ms", int(1000 * GREETING_SECONDS)),
        # A second server on the port would otherwise share its clients in silence.
        ("grpc.so_reuseport", 0),
        *liveness.channel_options(server=True),
    ]

"""Listening on Flower's gRPC stream, and deciding who is let in."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc

from hedgerow.common import protocol
from hedgerow.common.errors import InputError, excerpt, listing

from . import wire
from .accounts import strangers_at
from .addresses import Address
from .credentials import Credential, Roster, read_roster, serial_of
from .link import Link

log = logging.getLogger(__name__)

GREETING_SECONDS = 5
_SPARE_STREAMS = 64
_SPARE_CONNECTIONS = 1024
_OWN_FILES = 128
_GREETING = wire.encode_request(wire.Request(protocol.QUERY, config={protocol.PROTOCOL: protocol.VERSION}))


class StreamServer:
    """With credentials, TLS refuses strangers before any of our code runs, and a certificate is the client's id.

    Without them, a server on loopback admits the processes of its own account, or anyone's if it is `insecure`.
    """

    def __init__(
        self, address: Address, clients: int, reply_bytes: int, credentials: Path | None, insecure: bool = False
    ) -> None:
        self.clients, self.credentials = clients, credentials
        self.own_account_only = address.is_loopback and not (credentials or insecure)
        self._roster = read_roster(credentials) if credentials else {}
        self.roster_trouble: str | None = None
        """Why the roster could not be read at the last try."""
        self._links: dict[int, Link] = {}
        self._greeting: dict[Link, float] = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        streams = 2 * clients + _SPARE_STREAMS
        handler = {wire.METHOD: grpc.stream_stream_rpc_method_handler(self._join)}
        self._server = grpc.server(
            ThreadPoolExecutor(streams),
            [grpc.method_handlers_generic_handler(wire.SERVICE, handler)],
            options=_options(reply_bytes, _connection_limit(streams + _SPARE_CONNECTIONS)),
            maximum_concurrent_rpcs=streams,
        )
        self.address = Address(address.host, self._bind(address))
        self._refused_accounts: set[int] = set()
        self._server.start()
        threading.Thread(target=self._close_silent_streams, daemon=True).start()

    def _bind(self, address: Address) -> int:
        try:
            if self.credentials is None:
                return self._server.add_insecure_port(str(address))
            own = Credential.read(self.credentials, "server")
            keys = [(own.key.encode(), own.certificate.encode())]
            tls = grpc.ssl_server_credentials(keys, own.authority.encode(), require_client_auth=True)
            return self._server.add_secure_port(str(address), tls)
        except RuntimeError as error:
            raise InputError(
                f"cannot listen on {address}: the port is taken, or the host is not this machine"
            ) from error

    def roster(self) -> Roster:
        """As on disk now. While the file cannot be read, this is the last good one and `roster_trouble` is set."""
        try:
            # The last heartbeat comes after the stop, when throwaway credentials are gone.
            if self.credentials and not self._stopped.is_set():
                self._roster, self.roster_trouble = read_roster(self.credentials), None
        except InputError as error:
            self.roster_trouble = str(error)
        return self._roster

    def expected(self) -> set[int]:
        """The seats that somebody could take."""
        roster = self.roster()
        return {client for client in range(self.clients) if roster.get(client) or not self.credentials}

    def links(self) -> dict[int, Link]:
        """The admitted clients. One whose credential has been revoked since is closed here."""
        roster = self.roster()
        with self._lock:
            links = {client: link for client, link in self._links.items() if link not in self._greeting}
        for client, link in links.items():
            if roster.get(client) != link.serial:
                link.close(grpc.StatusCode.PERMISSION_DENIED, "its credential was revoked")
        return {client: link for client, link in links.items() if not link.verdict}

    def connected(self) -> list[int]:
        """As `links`, but it closes none."""
        with self._lock:
            return sorted(c for c, link in self._links.items() if not (link.verdict or link in self._greeting))

    def stop(self) -> None:
        """Clients are told only that the server is away, so they wait for it to come back."""
        self._stopped.set()
        with self._lock:
            links = [*self._links.values(), *self._greeting]
        for link in links:
            link.close(grpc.StatusCode.UNAVAILABLE, "the server stopped")
        self._server.stop(grace=1).wait()

    def _join(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        serial = client = None
        if self.credentials:
            peer: Any = context.auth_context()
            serial = serial_of(peer["x509_pem_cert"][0])
            client = next((c for c, valid in self.roster().items() if valid == serial), None)
            if self.roster_trouble:
                context.abort(grpc.StatusCode.UNAVAILABLE, "the server cannot read its roster just now")
            if client is None:
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "its credential was revoked")
        elif self.own_account_only:
            self._require_own_account(context)
        link = Link(incoming, context, serial)
        with self._lock:
            self._greeting[link] = time.monotonic() + GREETING_SECONDS
        if client is not None:
            # Seated at once, so that one credential never holds two streams, even silent ones.
            self._seat(client, link)
        link.ask(_GREETING).add_done_callback(lambda reply: self._greeted(link, client, reply))
        yield from link.outgoing()
        assert link.verdict
        context.abort(*link.verdict)

    def _require_own_account(self, context: grpc.ServicerContext) -> None:
        strangers = strangers_at(Address.parse(unquote(context.peer()).partition(":")[2]), facing=self.address)
        advice = "use credentials from `hedgerow enroll`, or start the server with --insecure"
        if strangers is None:
            # Worth another try: the system's table can miss a socket while others come and go.
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the server cannot tell which account this is; {advice}")
        elif strangers:
            if strangers - self._refused_accounts:
                self._refused_accounts |= strangers
                log.warning("refused a client of another account (user id %s)", listing(strangers))
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"it admits only its own account's processes; {advice}")

    def _greeted(self, link: Link, client: int | None, reply: Future[bytes]) -> None:
        if not reply.exception():
            response = wire.decode_response(protocol.QUERY, reply.result())
            if response.error is not None:
                link.close(grpc.StatusCode.INVALID_ARGUMENT, excerpt(response.error))
            elif client is None:
                self._seat(response.values.get(protocol.CLIENT), link)
        with self._lock:
            del self._greeting[link]

    def _seat(self, client: object, link: Link) -> None:
        if type(client) is not int or not 0 <= client < self.clients:
            reason = f"client {excerpt(client, 20)} is not among this run's {self.clients} clients"
            link.close(grpc.StatusCode.INVALID_ARGUMENT, reason)
            return
        with self._lock:
            previous, self._links[client] = self._links.get(client), link
        if previous:
            previous.close(grpc.StatusCode.ALREADY_EXISTS, f"another connection took its place as client {client}")

    def _close_silent_streams(self) -> None:
        while not self._stopped.wait(0.25):
            with self._lock:
                late = [link for link, deadline in self._greeting.items() if time.monotonic() > deadline]
            for link in late:
                link.close(grpc.StatusCode.DEADLINE_EXCEEDED, "it did not answer the greeting")


def _connection_limit(wanted: int) -> int:
    """As many as the limit on open files allows, so that strangers cannot take the ones that the run writes with."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = (sys.maxsize if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    allowed = min(wanted + _OWN_FILES, hard)
    if allowed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return allowed - _OWN_FILES


def _options(reply_bytes: int, connections: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_allowed_incoming_connections", connections),
        ("grpc.max_receive_message_length", reply_bytes),
        ("grpc.max_send_message_length", protocol.MAX_REQUEST_BYTES),
        # No compression, so that a small reply cannot unpack to a huge one.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        ("grpc.max_concurrent_streams", 1),
        ("grpc.server_handshake_timeout_ms", 1000 * GREETING_SECONDS),
        ("grpc.max_connection_idle_ms", 1000 * GREETING_SECONDS),
        # A second server on the port would otherwise share its clients in silence.
        ("grpc.so_reuseport", 0),
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        ("grpc.http2.max_pings_without_data", 0),
    ]

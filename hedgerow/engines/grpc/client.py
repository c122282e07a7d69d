"""A long-lived client on Flower's gRPC stream. It outlasts its server's restarts."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

import grpc

from hedgerow.client.participant import Participant
from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError, InputError, excerpt, listing
from hedgerow.common.npy import read_npy, write_npy
from hedgerow.tasks.dataset import UnfitError

from . import wire
from .accounts import strangers_at
from .addresses import Address
from .credentials import SERVER_NAME, Credential

log = logging.getLogger(__name__)

_REFUSALS = {grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ALREADY_EXISTS}
_RETRY_SECONDS = 0.5
_ACROSS_ACCOUNTS = "pass --credential, or trust whoever it is with --insecure"
_OPTIONS = [
    ("grpc.max_receive_message_length", protocol.MAX_REQUEST_BYTES),
    # Pings notice a server that vanished without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Each attempt really connects, instead of inheriting an earlier one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
]


def open_channel(address: Address, credential: Credential | None) -> grpc.Channel:
    # gRPC would send even loopback through a web proxy, whose account nobody has checked.
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_loopback))]
    if credential is None:
        return grpc.insecure_channel(str(address), options)
    pems = (credential.authority, credential.key, credential.certificate)
    tls = grpc.ssl_channel_credentials(*(pem.encode() for pem in pems))
    return grpc.secure_channel(str(address), tls, [*options, ("grpc.ssl_target_name_override", SERVER_NAME)])


@contextmanager
def open_stream(address: Address, credential: Credential | None) -> Iterator[tuple[Iterator[bytes], SimpleQueue]]:
    """The server's requests, and a queue for the replies."""
    replies: SimpleQueue[bytes | None] = SimpleQueue()
    with open_channel(address, credential) as channel:
        try:
            yield channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(iter(replies.get, None)), replies
        finally:
            replies.put(None)


def take_part(
    participant: Participant, address: Address, credential: Credential | None, patience: float, insecure: bool = False
) -> None:
    """Answer requests until the run ends. Raises if refused, or after `patience` seconds without a server.

    With no credential, a client on loopback answers only a process of its own account, unless it is `insecure`.
    """
    own_account_only = address.is_loopback and not (credential or insecure)
    last_contact, met, trouble = time.monotonic(), False, None
    logged: list[str] = []
    while True:
        connected, details = False, "the stream ended"
        try:
            with open_stream(address, credential) as (requests, replies):
                for content in requests:
                    if not connected:
                        # Only now is the other end surely in a process's hands, and nothing has been sent to it yet.
                        if own_account_only and not _is_own_server(address):
                            details = f"cannot tell whose process listens there; {_ACROSS_ACCOUNTS}"
                            break
                        log.info("client %d connected to %s", participant.client, address)
                    connected = met = True
                    request = wire.decode_request(content)
                    if request.kind == wire.DISMISS:
                        return
                    try:
                        replies.put(wire.encode_response(request.kind, _respond(participant, request, logged)))
                    except UnfitError as unfit:
                        _withdraw(
                            requests, replies, wire.encode_response(request.kind, wire.Response(error=str(unfit)))
                        )
                        raise InputError(unfit.detail) from None
            code = grpc.StatusCode.UNAVAILABLE
        except grpc.RpcError as error:
            code, details = error.code(), excerpt(error.details(), 400)
        if code in _REFUSALS:
            raise InputError(f"the server at {address} refused this client: {details}")
        if "TSI_PROTOCOL_FAILURE" in details and not met:
            raise InputError(f"the server at {address} does not have the certificate of this credential's federation")
        if connected:
            last_contact, trouble = time.monotonic(), None
        if time.monotonic() - last_contact > patience:
            hint = "" if credential or met else "; if the server has credentials, pass this client's with --credential"
            raise HedgerowError(f"no server at {address} for {patience:g} s ({details}){hint}")
        if code != trouble:
            log.warning("no stream to %s (%s); trying again for up to %g s", address, details, patience)
            trouble = code
        time.sleep(_RETRY_SECONDS)


def _is_own_server(address: Address) -> bool:
    """Raises for another account's. False if the system does not show whose it is, as when it has just left."""
    if strangers := strangers_at(address):
        raise InputError(f"another account (user id {listing(strangers)}) listens on {address}; {_ACROSS_ACCOUNTS}")
    return strangers is not None


def _withdraw(requests: Iterator[bytes], replies: SimpleQueue, last_reply: bytes) -> None:
    """End the stream, and wait until the server has read the reason."""
    replies.put(last_reply)
    replies.put(None)
    with suppress(grpc.RpcError):
        next(requests, None)


def _respond(participant: Participant, request: wire.Request, logged: list[str]) -> wire.Response:
    """`logged` holds the last failure, so that a refusal in every round is logged once."""
    try:
        reply = participant.handle(request.kind, {k: read_npy(v) for k, v in request.arrays.items()}, request.config)
    except UnfitError:
        raise
    except Exception as error:  # One failed request must not end a long-lived client.
        explained = isinstance(error, HedgerowError)
        if str(error) not in logged:
            log.error("cannot answer the server: %s", error, exc_info=not explained)
        logged[:] = [str(error)]
        return wire.Response(
            error=excerpt(error, 500) if explained else f"{type(error).__name__}; see the client's log"
        )
    if request.kind != protocol.TRAIN:
        return wire.Response(values=reply.metrics)
    tensors = [write_npy(reply.arrays[key]) for key in request.arrays if reply.arrays]
    return wire.Response(tensors, {**reply.metrics, **reply.attachments, protocol.KIND: protocol.DELTA})

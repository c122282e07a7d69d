"""A long-lived client on Flower's gRPC stream. It outlasts its server's restarts."""

import logging
import random
import time

import grpc

from hedgerow.client.participant import Participant
from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError, InputError, excerpt
from hedgerow.common.npy import read_npy, write_npy
from hedgerow.tasks.dataset import UnfitError

from . import wire
from .accounts import ACROSS_ACCOUNTS, is_own_server
from .addresses import Address
from .credentials import Credential
from .failures import explained, refusal
from .keeper import Keeper
from .stream import Conversation, LinkDead, open_stream

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 5


def take_part(
    participant: Participant,
    address: Address,
    credential: Credential | Keeper | None,
    patience: float,
    insecure: bool = False,
) -> None:
    """Answer requests until the run ends. Raises if refused, or after `patience` seconds without a server.

    With no credential, a client on loopback answers only a process of its own account, unless it is `insecure`. With a
    `Keeper`, it renews its credential.
    """
    own_account_only = address.is_loopback and not (credential or insecure)
    keeper = credential if isinstance(credential, Keeper) else None
    last_contact, met, trouble = time.monotonic(), False, None
    logged: list[str] = []
    while True:
        connected, code, details = False, grpc.StatusCode.UNAVAILABLE, "the stream ended"
        own = credential.credential if isinstance(credential, Keeper) else credential
        try:
            with open_stream(address, own) as stream, Conversation(*stream) as conversation:
                for content in conversation:
                    # Only now is the other end surely in a process's hands, and nothing has been sent to it yet.
                    if not connected and own_account_only and not is_own_server(address):
                        details = f"cannot tell whose process listens there; {ACROSS_ACCOUNTS}"
                        break
                    if (request := wire.decode_request(content)).kind == wire.DISMISS:
                        return
                    try:
                        response = (keeper and keeper.respond(request)) or _respond(participant, request, logged)
                    except UnfitError as unfit:
                        conversation.withdraw(wire.encode_response(request.kind, wire.Response(error=str(unfit))))
                        raise InputError(unfit.detail) from None
                    if not connected:
                        log.info("client %d connected to %s", participant.client, address)
                        connected = met = True
                        conversation.beats = wire.BEATS in request.config
                        response.values |= {wire.BEATS: True, wire.RENEWS: bool(keeper)}
                    conversation.reply(wire.encode_response(request.kind, response))
        except LinkDead:
            details = "the link went dead"
        except grpc.RpcError as error:
            code, details = error.code(), excerpt(error.details(), 400)
        if final := refusal(address, own, code, details, met):
            raise InputError(final)
        if connected:
            last_contact, trouble = time.monotonic(), None
        if (away := time.monotonic() - last_contact) > patience:
            hint = "" if own or met else "; if the server has credentials, pass this client's with --credential"
            raise HedgerowError(f"no server at {address} for {patience:g} s ({explained(address, own, details)}){hint}")
        if code != trouble:
            cause = explained(address, own, details)
            log.warning("no stream to %s (%s); trying again for up to %g s", address, cause, patience)
            trouble = code
        # Spread out, so that a fleet does not come back all at once.
        time.sleep(
            min(_FIRST_RETRY_SECONDS + away / 20, _LONGEST_RETRY_SECONDS) * random.SystemRandom().uniform(0.5, 1)
        )


def _respond(participant: Participant, request: wire.Request, logged: list[str]) -> wire.Response:
    """`logged` holds the last failure, so that a refusal in every round is logged once."""
    try:
        reply = participant.handle(request.kind, {k: read_npy(v) for k, v in request.arrays.items()}, request.config)
    except UnfitError:
        raise
    except Exception as error:  # One failed request must not end a long-lived client.
        is_explained = isinstance(error, HedgerowError)
        if str(error) not in logged:
            log.error("cannot answer the server: %s", error, exc_info=not is_explained)
        logged[:] = [str(error)]
        return wire.Response(
            error=excerpt(error, 500) if is_explained else f"{type(error).__name__}; see the client's log"
        )
    if request.kind != protocol.TRAIN:
        return wire.Response(values=reply.metrics)
    tensors = [write_npy(reply.arrays[key]) for key in request.arrays if reply.arrays]
    return wire.Response(tensors, {**reply.metrics, **reply.attachments, protocol.KIND: protocol.DELTA})

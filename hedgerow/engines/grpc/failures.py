"""What gRPC's errors mean to the person who runs a client."""

import time

import grpc

from . import certificates
from .addresses import Address
from .credentials import Credential
from .proxies import proxy_for

_REFUSALS = {grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ALREADY_EXISTS}


def refusal(address: Address, own: Credential | None, code: grpc.StatusCode, details: str, met: bool) -> str | None:
    """A failure that trying again cannot mend. `met` is whether this server has admitted the client before."""
    if code in _REFUSALS:
        advice = f"; {new_credential(own)}" if own and "its credential" in details else ""
        return f"the server at {address} refused this client: {details}{advice}"
    if "TSI_PROTOCOL_FAILURE" in details and not met:
        return f"the server at {address} does not have the certificate of this credential's federation"
    return None


def explained(address: Address, own: Credential | None, details: str) -> str:
    if proxy := proxy_for(address):
        details = f"through {proxy}: {details}"
    if own and own.ends < time.time():
        # TLS refuses such a certificate without a word, and this machine's clock may be wrong.
        return (
            f"by this machine's clock, the credential expired on {certificates.date(own.ends)}; {new_credential(own)}"
        )
    return details


def new_credential(own: Credential) -> str:
    return f"the operator can issue a new one with `hedgerow enroll --add {own.client}`"

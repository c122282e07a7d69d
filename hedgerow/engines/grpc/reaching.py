"""The way to a server, one step at a time, with plain sockets. gRPC reports all of these failures alike."""

import base64
import http.client
import socket
import ssl
import time
from urllib.parse import unquote, urlsplit

from hedgerow.common.errors import InputError, excerpt

from . import certificates
from .addresses import Address
from .credentials import Credential
from .proxies import Proxy

SECONDS = 20
_CERTIFICATE_DATES = (9, 10)  # OpenSSL's codes for one that is not valid yet, and for one that has expired.


def connect(address: Address, proxy: Proxy | None = None) -> socket.socket:
    if proxy:
        return _tunnel(address, proxy)
    try:
        return socket.create_connection(address, SECONDS)
    except (socket.gaierror, UnicodeError):
        raise InputError(
            f"the name {address.host} is not known here. Check its spelling, and this host's DNS"
        ) from None
    except ConnectionRefusedError:
        raise InputError(
            f"nothing listens on {address}. Check the port, and ask the operator whether the server runs, "
            f"with --address 0.0.0.0:{address.port} if it is on another host"
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot reach {address}: {error.strerror or error}. Ask for outgoing TCP to that port to be allowed, or "
            "set https_proxy if this network has a proxy"
        ) from None


def reach_proxy(proxy: Proxy, address: Address) -> None:
    try:
        socket.create_connection(proxy.address, SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot reach {proxy}: {error}. Correct {proxy.variable}, or add {address.host} to no_proxy"
        ) from None


def _tunnel(address: Address, proxy: Proxy) -> socket.socket:
    parts, connection = urlsplit(proxy.url), http.client.HTTPConnection(*proxy.address, timeout=SECONDS)
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    connection.set_tunnel(*address, headers={"Proxy-Authorization": f"Basic {login}"} if parts.username else {})
    try:
        connection.connect()
    except (OSError, http.client.HTTPException) as error:
        advice = (
            f"Give it a name and a password, as in {proxy.variable}=http://NAME:PASSWORD@{proxy.address}"
            if " 407" in str(error)
            else f"Check the address, ask for CONNECT to port {address.port} to be allowed, or add {address.host} to "
            "no_proxy"
        )
        raise InputError(f"{proxy} does not connect to {address}: {excerpt(error)}. {advice}") from None
    return connection.sock


def shake_hands(connection: socket.socket, own: Credential | None) -> str:
    """Whether the server's use of TLS suits this credential. The site's own certificate is not shown here."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if own:
        context.load_verify_locations(cadata=own.authority)
    try:
        with context.wrap_socket(connection, server_hostname=certificates.SERVER_NAME) as secure:
            end = certificates.end_of(ssl.DER_cert_to_PEM_cert(secure.getpeercert(True) or b""))
            return (
                f"{secure.version()}, with the federation's server, whose certificate ends on {certificates.date(end)}"
            )
    except ssl.SSLCertVerificationError as error:
        if not own:
            raise InputError("the server uses TLS. Ask its operator for a credential, and pass --credential") from None
        if error.verify_code in _CERTIFICATE_DATES:
            raise InputError(
                f"the server's certificate, or this credential's copy of the authority's, has expired by this host's "
                f"clock, which says {certificates.date(time.time())}. Correct the clock, or ask the operator to run "
                "`hedgerow enroll --renew-server`"
            ) from None
        raise InputError(
            "the certificate at this address is not that of this credential's federation. Check the address and the "
            "credential; if a firewall inspects TLS, ask for this address to be exempted"
        ) from None
    except OSError as error:
        if not own:
            return "none, so updates would travel unencrypted"
        raise InputError(
            f"the handshake failed ({excerpt(getattr(error, 'reason', None) or error)}). Check the port, and ask the "
            "operator whether the server was started with --credentials"
        ) from None

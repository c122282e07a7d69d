"""What a server needs of its sockets that gRPC does not offer."""

import os
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import unquote

import psutil

from .addresses import Address

_OWN_FILES = 128


def peer_address(peer: str) -> Address:
    """From gRPC's `ipv4:127.0.0.1:1234` or `ipv6:%5B::1%5D:1234`."""
    return Address.parse(unquote(peer).partition(":")[2])


def hang_up(port: int, peers: Collection[Address]) -> None:
    """End these connections. grpc.aio can end a call only with a status, which waits behind any unread request."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.laddr[1:] == (port,) and _plain(connection.raddr) in peers:
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as held:
                # The number may have passed to another connection since the list was made.
                if _plain(held.getpeername()) in peers:
                    held.shutdown(socket.SHUT_RDWR)


def _plain(address: tuple) -> Address:
    return Address(address[0].removeprefix("::ffff:"), address[1])


def connection_limit(wanted: int) -> int:
    """As many as the limit on open files allows, so that strangers cannot take the ones that the run writes with."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = (sys.maxsize if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    allowed = min(wanted + _OWN_FILES, hard)
    if allowed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return allowed - _OWN_FILES

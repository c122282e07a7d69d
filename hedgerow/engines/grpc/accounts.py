"""Which account holds the other end of a connection on loopback, from Linux's tables of sockets."""

import os
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from hedgerow.common.errors import InputError, listing

from .addresses import Address

ACROSS_ACCOUNTS = "pass --credential, or trust whoever it is with --insecure"
_TABLES = Path("/proc/net")
_ESTABLISHED = "01"


def is_own_server(address: Address) -> bool:
    """Raises for another account's. False if the system does not show whose it is, as when it has just left."""
    if strangers := strangers_at(address):
        raise InputError(f"another account (user id {listing(strangers)}) listens on {address}; {ACROSS_ACCOUNTS}")
    return strangers is not None


def strangers_at(end: Address, facing: Address | None = None) -> set[int] | None:
    """The other accounts that hold a connected socket at `end`, or None if the system shows nobody there.

    With `facing`, only the sockets that are connected to it count.
    """
    owners = {
        owner
        for local, remote, owner in _connections(end.port)
        if _is_at(end, local) and (facing is None or _is_at(facing, remote))
    }
    return owners - {os.geteuid()} if owners else None


def _connections(port: int) -> Iterator[tuple[str, str, int]]:
    """Each open connection with an end on this port: the socket's own end, the other end, and its account."""
    marker = f":{port:04X} "
    for table in _TABLES.glob("tcp*"):
        for line in table.read_text().splitlines():
            if marker in line:
                _, local, remote, state, _, _, _, owner, _, inode, *_ = line.split()
                # A socket that no process holds any more, or yet, has no inode and may be listed as root's.
                if state == _ESTABLISHED and inode != "0":
                    yield local, remote, int(owner)


def _is_at(address: Address, listed: str) -> bool:
    digits, port = listed.split(":")
    # The host is listed as 32-bit words in the machine's byte order.
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    host = _plain(ip_address(struct.pack(f"={len(words)}I", *words)))
    on_host = host.is_loopback if address.host == "localhost" else host == _plain(ip_address(address.host))
    return on_host and int(port, 16) == address.port


def _plain(host: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """gRPC carries IPv4 over IPv6 sockets where it can."""
    return getattr(host, "ipv4_mapped", None) or host

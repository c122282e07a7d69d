"""Which web proxy a client goes through. gRPC alone would ignore upper-case names, and send even loopback there."""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import urlsplit

from hedgerow.common.errors import InputError

from .addresses import Address


class Proxy(NamedTuple):
    variable: str
    address: Address
    url: str
    """With any password, so not for messages."""

    def __str__(self) -> str:
        return f"the proxy {self.address} (from {self.variable})"


def proxy_for(address: Address) -> Proxy | None:
    variable, url = _first_set("grpc_proxy", "https_proxy", "http_proxy")
    exceptions = ",".join(_first_set(name)[1] for name in ("no_grpc_proxy", "no_proxy")).replace(",", " ").split()
    if not url or address.is_loopback or any(_covers(entry.lower(), address) for entry in exceptions):
        return None
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname:
            proxy = Address(parts.hostname, parts.port or 80)
            return Proxy(variable, proxy, f"http://{''.join(parts.netloc.rpartition('@')[:2])}{proxy}")
    raise InputError(
        f"{variable} is not of the form http://HOST:PORT, the only kind of proxy that gRPC can use. "
        f"Name such a proxy in grpc_proxy, or add {address.host} to no_proxy to connect directly"
    )


def _first_set(*names: str) -> tuple[str, str]:
    found = ((each, os.environ.get(each, "").strip()) for name in names for each in (name, name.upper()))
    return next(((name, value) for name, value in found if value), ("", ""))


def _covers(entry: str, address: Address) -> bool:
    """An entry is `*`, a domain with those below it, a host with or without a port, or a network."""
    with suppress(ValueError):
        return ip_address(address.host) in ip_network(entry.strip("[]"), strict=False)
    domain = entry.lstrip("*.")
    return entry == "*" or any(name == domain or name.endswith(f".{domain}") for name in (address.host, str(address)))

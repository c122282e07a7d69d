"""HOST:PORT, and whether it stays on this machine."""

import ipaddress
from typing import NamedTuple
from urllib.parse import urlsplit

from hedgerow.common.errors import InputError

DEFAULT_PORT = 9092
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            parts = urlsplit(f"//{text.strip()}")
            if parts.hostname and not parts.path and parts.username is None:
                return cls(parts.hostname, DEFAULT_PORT if parts.port is None else parts.port)
        except ValueError:
            pass
        raise InputError(
            f"{text!r} is not an address; write HOST:PORT, as in {DEFAULT_ADDRESS} or [::1]:{DEFAULT_PORT}"
        )

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

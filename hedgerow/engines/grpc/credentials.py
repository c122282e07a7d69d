"""Credential files, and the roster of those that a server admits."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically, writing
from hedgerow.experiment.sources import FORMAT_VERSION, require_version

CREDENTIAL = "credential.json"
ROSTER = "roster.json"
# A federation's own authority signs this name for its server alone, so the server's host name does not matter.
SERVER_NAME = "hedgerow-server"
_MAX_BYTES = 16 * 2**20

Roster = dict[int, str | None]
"""Each client's one valid certificate, by serial number; None once revoked."""


@dataclass(frozen=True, repr=False)
class Credential:
    holder: str
    """"authority", "server" or "client-N"."""
    certificate: str
    key: str
    authority: str

    @classmethod
    def read(cls, path: Path, role: str) -> "Credential":
        path = path / CREDENTIAL if path.is_dir() else path
        try:
            credential = cls(**_read(path))
            serialization.load_pem_private_key(credential.key.encode(), None)
            x509.load_pem_x509_certificates((credential.certificate + credential.authority).encode())
            holder = credential.holder.partition("-")[0]
        except InputError:
            raise
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is not a whole Hedgerow credential") from error
        if holder != role:
            raise InputError(f"{path} is the credential of the {credential.holder}, and a {role}'s is needed")
        return credential

    def write(self, folder: Path) -> None:
        with writing(folder):
            folder.mkdir(mode=0o700, exist_ok=True)
        _write(folder / CREDENTIAL, asdict(self))

    @property
    def client(self) -> int:
        return int(self.holder.removeprefix("client-"))


def serial_of(certificate: bytes) -> str:
    return f"{x509.load_pem_x509_certificate(certificate).serial_number:x}"


def server_folder(path: Path) -> Path:
    """Either the folder that `enroll` wrote, or a copy of its server part."""
    return path / "server" if (path / "server").is_dir() else path


def read_roster(folder: Path) -> Roster:
    clients = _read(folder / ROSTER).get("clients")
    if not isinstance(clients, dict) or not all(client.isdecimal() for client in clients):
        raise InputError(f"{folder / ROSTER} is not a Hedgerow roster")
    return {int(client): serial for client, serial in clients.items()}


def write_roster(folder: Path, roster: Roster) -> None:
    _write(folder / ROSTER, {"clients": dict(sorted(roster.items()))})


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
        content = dict(json.loads(path.read_bytes()))
        version = content.pop("format_version")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not a file from `hedgerow enroll`: {error}") from error
    require_version(version, path)
    return content


def _write(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION} | content, indent=1).encode(), private=True)

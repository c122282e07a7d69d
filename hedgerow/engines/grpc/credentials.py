"""Credential files, and the roster of those that a server admits."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically, writing
from hedgerow.experiment.sources import FORMAT_VERSION, require_version

from . import certificates
from .addresses import Address

CREDENTIAL = "credential.json"
ROSTER = "roster.json"
RENEWALS = "renewals.json"
DEFAULT_DAYS = 365
_MAX_BYTES = 16 * 2**20

Roster = dict[int, str | None]
"""Each client's one valid enrolment, by the serial number of its first certificate; None once revoked."""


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
            certificates.load(credential.authority)
            if certificates.public_key(credential.key) != certificates.certified_key(credential.certificate):
                raise ValueError("its key is not its certificate's")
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
        self.write_file(folder / CREDENTIAL)

    def write_file(self, path: Path) -> None:
        _write(path, asdict(self))

    @property
    def ends(self) -> float:
        return certificates.end_of(self.certificate)

    @property
    def client(self) -> int:
        return int(self.holder.removeprefix("client-"))


def client_id(own: Credential | None, given: int | None, address: Address, insecure: bool) -> int:
    """Raises if these options do not name one client, or would send its updates unencrypted."""
    if own and given not in (None, own.client):
        raise InputError(f"--id is {given}, but the credential belongs to client {own.client}")
    if (client := own.client if own else given) is None:
        raise InputError("pass --credential FILE, or --id N for a server without credentials")
    if not (own or address.is_loopback or insecure):
        raise InputError(
            f"updates would travel to {address} unencrypted; pass --credential, or accept that with --insecure"
        )
    return client


@dataclass
class Change:
    event: str
    """"enrolled" or "revoked"."""
    clients: list[int]
    at: float
    by: str
    ends: float | None = None


@dataclass
class Register:
    """All that the roster's file holds."""

    clients: Roster = field(default_factory=dict)
    days: float = DEFAULT_DAYS
    """How long a client's certificate lasts, from its enrolment or its renewal."""
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Register":
        content = _read(folder / ROSTER)
        try:
            return _REGISTER.validate_python({"clients": None} | content)
        except ValidationError:
            raise InputError(f"{folder / ROSTER} is not a Hedgerow roster") from None

    def write(self, folder: Path) -> None:
        _write(folder / ROSTER, asdict(self) | {"clients": dict(sorted(self.clients.items()))})

    def ends(self, renewals: dict[str, float]) -> dict[int, float]:
        """When each enrolled client's certificate ends. Those from before they had an end are left out."""
        first = {client: change.ends for change in self.changes for client in change.clients}
        valid = ((client, serial, first.get(client)) for client, serial in self.clients.items() if serial)
        return {client: max(end, renewals.get(serial, 0)) for client, serial, end in valid if end}


_REGISTER = TypeAdapter(Register)


def server_folder(path: Path) -> Path:
    """Either the folder that `enroll` wrote, or a copy of its server part."""
    return path / "server" if (path / "server").is_dir() else path


def read_roster(folder: Path) -> Roster:
    return Register.read(folder).clients


def read_renewals(folder: Path) -> dict[str, float]:
    """The end of each enrolment's latest certificate. This is for information: nobody is admitted or refused by it."""
    try:
        return {serial: float(end) for serial, end in _read(folder / RENEWALS)["ends"].items()}
    except (InputError, KeyError, AttributeError, TypeError, ValueError):
        return {}


def write_renewals(folder: Path, ends: dict[str, float]) -> None:
    _write(folder / RENEWALS, {"ends": ends})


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

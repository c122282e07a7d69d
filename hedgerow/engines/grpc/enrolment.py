"""A federation's own certificate authority: issuing and revoking credentials."""

import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hedgerow.common.errors import InputError, listing
from hedgerow.common.files import write_atomically, writing
from hedgerow.common.locking import exclusive
from hedgerow.runs.event_log import account

from . import certificates
from .certificates import DAY
from .credentials import CREDENTIAL, ROSTER, Change, Credential, Register, Roster

CERTIFICATE = "certificate.pem"
SERVER_DAYS, AUTHORITY_DAYS = 3 * 365, 10 * 365


def client_folder(directory: Path, client: int) -> Path:
    return directory / f"client-{client}"


def enroll(
    directory: Path,
    clients: int = 0,
    add: Iterable[int] = (),
    revoke: Iterable[int] = (),
    *,
    days: float | None = None,
    site_key: Any = None,
) -> Roster:
    """Enrol each of the first `clients` that never was; give those in `add` a new credential; end those in `revoke`.

    `days` becomes the life of every client's certificate from now on. With a `site_key`, the public half of a key that
    its site made, the one client in `add` gets only a certificate.
    """
    add, revoke, server = set(add), set(revoke), directory / "server"
    if add & revoke:
        raise InputError(f"cannot both add and revoke client {listing(add & revoke)}")
    if site_key and len(add) != 1:
        raise InputError("a request is for one client; name it with --add ID")
    if not (clients or site_key or (server / ROSTER).exists()):
        raise InputError(f"nobody is enrolled in {directory}; start a federation there with --clients N")
    with exclusive(directory):
        register = Register.read(server) if (server / ROSTER).exists() else Register()
        roster, register.days, now = register.clients, days or register.days, time.time()
        if strangers := revoke - roster.keys():
            raise InputError(f"client {listing(strangers)} is not enrolled in {directory}")
        if newcomers := sorted(add | (set(range(clients)) - roster.keys())):
            authority, ends = _authority(directory, is_new=not roster), int(now + register.days * DAY)
            for client in newcomers:
                own = site_key if client in add else None
                roster[client] = _enrol(client_folder(directory, client), authority, ends, own)
            register.changes.append(Change("enrolled", newcomers, now, account(), ends))
        if ended := sorted(client for client in revoke if roster[client]):
            roster |= dict.fromkeys(ended)
            register.changes.append(Change("revoked", ended, now, account()))
        if newcomers or ended or days:
            register.write(server)
    return roster


def renew_server(directory: Path) -> None:
    """Extend the server's certificate and the authority's. Both keep their keys, so every credential stays valid."""
    with exclusive(directory):
        server = Credential.read(directory / "server", "server")
        authority = Credential.read(directory / "authority", "authority")
        if authority.ends < time.time() + AUTHORITY_DAYS * DAY:
            authority = _signed("authority", authority.key, AUTHORITY_DAYS, None)
            authority.write(directory / "authority")
        _signed("server", server.key, SERVER_DAYS, authority).write(directory / "server")


def _authority(directory: Path, is_new: bool) -> Credential:
    """It also gives the server a credential if that has none."""
    if is_new and not (directory / "authority" / CREDENTIAL).exists():
        _signed("authority", certificates.new_key(), AUTHORITY_DAYS, None).write(directory / "authority")
    authority = Credential.read(directory / "authority", "authority")
    if authority.ends < time.time():
        raise InputError(f"the authority's certificate has expired; run `hedgerow enroll {directory} --renew-server`")
    if not (directory / "server" / CREDENTIAL).exists():
        _signed("server", certificates.new_key(), SERVER_DAYS, authority).write(directory / "server")
    return authority


def _signed(holder: str, key: str, days: float, authority: Credential | None) -> Credential:
    ends, signer = time.time() + days * DAY, authority.key if authority else key
    certificate = certificates.issue(holder, certificates.public_key(key), ends, "authority", signer)
    return Credential(holder, certificate, key, authority.certificate if authority else certificate)


def _enrol(folder: Path, authority: Credential, ends: float, site_key: Any) -> str:
    """Fill a client's folder, and return the serial number for the roster."""
    key = "" if site_key else certificates.new_key()
    public = site_key or certificates.public_key(key)
    certificate = certificates.issue(folder.name, public, ends, "authority", authority.key)
    with writing(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
        if site_key:
            write_atomically(folder / CERTIFICATE, (certificate + authority.certificate).encode())
        else:
            replace(authority, holder=folder.name, certificate=certificate, key=key).write(folder)
        # What an earlier enrolment left no longer works.
        (folder / (CREDENTIAL if site_key else CERTIFICATE)).unlink(missing_ok=True)
    return certificates.enrolment_of(certificate)

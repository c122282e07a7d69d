"""A server's view of its credentials: who is enrolled now, until when, and the renewal of their certificates."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.runs.event_log import log_event, read_log, timestamp

from . import certificates
from .certificates import DAY
from .credentials import ROSTER, Credential, Register, read_renewals, write_renewals

log = logging.getLogger(__name__)

# Of a certificate's life: with this much left a client renews it, and with this much its renewal is overdue.
_RENEW_AT, _OVERDUE_AT = 1 / 2, 1 / 4
_OWN_WARNING_DAYS = 180
_MOST_LOGGED_SINGLY = 100
_RENEW_SERVER = "run `hedgerow enroll --renew-server`, and restart the server with --resume"


@dataclass
class Identity:
    """What a client's certificate says."""

    client: int
    enrolment: str
    ends: float

    @classmethod
    def of(cls, certificate: str) -> "Identity":
        number = certificates.holder_of(certificate).removeprefix("client-")
        client = int(number) if number.isdecimal() else -1
        return cls(client, certificates.enrolment_of(certificate), certificates.end_of(certificate))


class Admission:
    """The server signs renewals with its own key, which no client trusts as an authority's.

    So the authority's key can stay elsewhere, and the server's folder can be read-only. A renewal names the enrolment
    that it continues, so revoking that ends every certificate that came of it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.own = folder, Credential.read(folder, "server")
        self.trouble: str | None = None
        """Why the roster could not be read at the last try."""
        self._stamp, self.register = self._file_stamp(), Register.read(folder)
        self._renewals, self._unsaved = read_renewals(folder), False
        self._logged: Register | None = None
        self._lock = threading.Lock()
        self._own_ends = {"server": self.own.ends, "authority": certificates.end_of(self.own.authority)}
        self._warned_at = 0.0
        for holder, end in self._own_ends.items():
            if end < time.time():
                raise InputError(f"the {holder}'s certificate expired on {certificates.date(end)}; {_RENEW_SERVER}")

    def tls(self) -> grpc.ServerCredentials:
        key = self.own.key
        renewals = certificates.issue("renewals", certificates.public_key(key), self.own.ends, "renewals", key)
        keys, trusted = [(key.encode(), self.own.certificate.encode())], self.own.authority + renewals
        return grpc.ssl_server_credentials(keys, trusted.encode(), require_client_auth=True)

    def refresh(self) -> None:
        """While the file cannot be read, `register` is the last good one and `trouble` is set."""
        with self._lock:
            if (stamp := self._file_stamp()) != self._stamp or self.trouble:
                try:
                    self._stamp, self.register, self.trouble = stamp, Register.read(self.folder), None
                except InputError as error:
                    self.trouble = str(error)

    def _file_stamp(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            found = (self.folder / ROSTER).stat()
            return found.st_ino, found.st_size, found.st_ctime_ns

    def objection(self, identity: Identity) -> str | None:
        if self.register.clients.get(identity.client) != identity.enrolment:
            return "its credential was revoked"
        if identity.ends < time.time():
            return f"its credential expired on {certificates.date(identity.ends)}"
        return None

    def is_due(self, identity: Identity) -> bool:
        return identity.ends - time.time() < _RENEW_AT * self.register.days * DAY

    def renewal(self, identity: Identity, public: Any) -> str:
        ends, holder = time.time() + self.register.days * DAY, f"client-{identity.client}"
        return certificates.issue(holder, public, ends, "renewals", self.own.key, identity.enrolment)

    def note(self, identity: Identity) -> None:
        """A client has shown that it holds a renewed certificate."""
        if identity.ends > self._renewals.get(identity.enrolment, 0):
            self._renewals[identity.enrolment], self._unsaved = identity.ends, True

    def expiring(self) -> dict[str, float]:
        now, register = time.time(), self.register
        # Lengthening the life makes renewals due, but not overdue.
        first = {c: change.ends - change.at for change in register.changes if change.ends for c in change.clients}
        clients = {
            f"client-{client}": end
            for client, end in register.ends(self._renewals).items()
            if end - now < _OVERDUE_AT * min(register.days * DAY, first[client])
        }
        return clients | {holder: end for holder, end in self._own_ends.items() if end < now + _OWN_WARNING_DAYS * DAY}

    def keep_records(self, run: Path | None) -> None:
        """For one thread to call now and then."""
        if self._unsaved:
            self._unsaved = False
            with suppress(HedgerowError):
                write_renewals(self.folder, self._renewals.copy())
        if run and self._logged is not (register := self.register):
            self._logged = register
            _log_changes(run, register)
        if (now := time.time()) > self._warned_at + DAY:
            self._warned_at = now
            for holder, end in self._own_ends.items():
                if end < now + _OWN_WARNING_DAYS * DAY:
                    log.warning("the %s's certificate ends on %s; %s", holder, certificates.date(end), _RENEW_SERVER)


def _log_changes(run: Path, register: Register) -> None:
    """`enroll` knows no run, so the server copies its history into the run's log."""
    known = {(event["event"], event["time"], event.get("client")) for event in read_log(run)}
    for change in register.changes:
        is_fleet = len(change.clients) > _MOST_LOGGED_SINGLY
        details = {"clients": change.clients if is_fleet else None, "expires": change.ends and timestamp(change.ends)}
        for client in [None] if is_fleet else change.clients:
            if (change.event, timestamp(change.at), client) not in known:
                log_event(run, change.event, client=client, at=change.at, by=change.by, **details)

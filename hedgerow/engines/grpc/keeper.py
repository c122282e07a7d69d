"""A client's own credential through its renewals."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hedgerow.common.budget import ledger_path
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.common.files import writing

from . import certificates, wire
from .credentials import CREDENTIAL, Credential

log = logging.getLogger(__name__)


class Keeper:
    """A renewal replaces the credential's file. If that is read-only, it goes in the account's state folder."""

    def __init__(self, credential: Credential, path: Path) -> None:
        self.credential, self.path = credential, path
        self._next_key: str | None = None

    @classmethod
    def open(cls, path: Path) -> "Keeper":
        path = (path / CREDENTIAL if path.is_dir() else path).absolute()
        keeper = cls(Credential.read(path, "client"), path)
        with suppress(InputError):
            if (renewed := Credential.read(keeper._spare_path, "client")).ends > keeper.credential.ends:
                keeper.credential = renewed
        return keeper

    @property
    def _spare_path(self) -> Path:
        return ledger_path().with_name("credentials") / f"{Path(self._enrolment).name}.json"

    @property
    def _enrolment(self) -> str:
        return certificates.enrolment_of(self.credential.certificate)

    def respond(self, request: wire.Request) -> wire.Response | None:
        """None for a request that is not about renewal."""
        if wire.RENEW in request.config:
            self._next_key = certificates.new_key()
            return wire.Response(values={wire.SIGNING_REQUEST: certificates.signing_request(self._next_key)})
        if wire.CERTIFICATE not in request.config:
            return None
        try:
            renewed = self._renewed(str(request.config[wire.CERTIFICATE]), str(request.config.get(wire.AUTHORITY)))
            place = self._store(renewed)
        except (ValueError, HedgerowError) as error:
            log.warning("cannot renew the credential, which ends on %s: %s", self._end, error)
            return wire.Response(error="it cannot store the renewed credential; see the client's log")
        self.credential = renewed
        log.info("renewed the credential until %s, in %s", self._end, place)
        return wire.Response()

    @property
    def _end(self) -> str:
        return certificates.date(self.credential.ends)

    def _renewed(self, certificate: str, authority: str) -> Credential:
        old, key, self._next_key = self.credential, self._next_key, None
        if not key or certificates.certified_key(certificate) != certificates.public_key(key):
            raise ValueError("the server signed another key than this client's")
        if (certificates.holder_of(certificate), certificates.enrolment_of(certificate)) != (
            old.holder,
            self._enrolment,
        ):
            raise ValueError("the server's certificate is for another client")
        # The authority may have been extended, but a server cannot put another in its place.
        is_same = certificates.certified_key(authority) == certificates.certified_key(old.authority)
        is_extended = is_same and certificates.end_of(authority) > certificates.end_of(old.authority)
        return replace(old, certificate=certificate, key=key, authority=authority if is_extended else old.authority)

    def _store(self, renewed: Credential) -> Path:
        with suppress(HedgerowError):
            # The file may by now hold a new enrolment, for the client's next start.
            if certificates.enrolment_of(Credential.read(self.path, "client").certificate) == self._enrolment:
                renewed.write_file(self.path.resolve())
                return self.path
        with writing(spare := self._spare_path):
            spare.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        renewed.write_file(spare)
        return spare

"""A federation's own certificate authority: issuing and revoking credentials."""

from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hedgerow.common.errors import InputError, listing
from hedgerow.common.locking import exclusive

from .credentials import CREDENTIAL, ROSTER, SERVER_NAME, Credential, Roster, read_roster, serial_of, write_roster

# A board with no clock boots in 1970, and the roster, not a date, ends a credential.
_VALID = datetime(1970, 1, 1, tzinfo=timezone.utc), datetime(9999, 12, 31, tzinfo=timezone.utc)


def client_folder(directory: Path, client: int) -> Path:
    return directory / f"client-{client}"


def enroll(directory: Path, clients: int = 0, add: Iterable[int] = (), revoke: Iterable[int] = ()) -> Roster:
    """Enrol each of the first `clients` that never was; give those in `add` a new credential; end those in `revoke`."""
    add, revoke, server = set(add), set(revoke), directory / "server"
    if add & revoke:
        raise InputError(f"cannot both add and revoke client {listing(add & revoke)}")
    if not clients and not (server / ROSTER).exists():
        raise InputError(f"nobody is enrolled in {directory}; start a federation there with --clients N")
    with exclusive(directory):
        roster = read_roster(server) if (server / ROSTER).exists() else {}
        if strangers := revoke - roster.keys():
            raise InputError(f"client {listing(strangers)} is not enrolled in {directory}")
        if newcomers := sorted(add | (set(range(clients)) - roster.keys())):
            if not roster and not (directory / "authority" / CREDENTIAL).exists():
                _issue("authority", None).write(directory / "authority")
            authority = Credential.read(directory / "authority", "authority")
            if not (server / CREDENTIAL).exists():
                _issue("server", authority).write(server)
            for client in newcomers:
                credential = _issue(f"client-{client}", authority)
                credential.write(client_folder(directory, client))
                roster[client] = serial_of(credential.certificate.encode())
        if newcomers or revoke:
            write_roster(server, roster := roster | dict.fromkeys(revoke))
    return roster


def _issue(holder: str, authority: Credential | None) -> Credential:
    key = ec.generate_private_key(ec.SECP256R1())
    signer: Any = serialization.load_pem_private_key(authority.key.encode(), None) if authority else key
    builder = (
        x509.CertificateBuilder(
            _name("authority"), _name(holder), key.public_key(), x509.random_serial_number(), *_VALID
        )
    ).add_extension(x509.BasicConstraints(ca=authority is None, path_length=None), critical=True)
    if holder == "server":
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
    if authority:
        usage = ExtendedKeyUsageOID.SERVER_AUTH if holder == "server" else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(signer, hashes.SHA256()).public_bytes(pem).decode()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
    return Credential(holder, certificate, private, authority.certificate if authority else certificate)


def _name(holder: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"hedgerow {holder}")])

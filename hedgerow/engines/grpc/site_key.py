"""A key that is made at its site and never leaves it."""

from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import Encoding

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically, writing

from . import certificates
from .credentials import Credential

KEY, REQUEST = "key.pem", "request.pem"
_MAX_BYTES = 2**16


def make_request(folder: Path) -> Any:
    """Write a request to be signed, and return its public key. A key that awaits its certificate is kept."""
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (folder / KEY).exists():
        write_atomically(folder / KEY, certificates.new_key().encode(), private=True)
    key = _waiting_key(folder)
    write_atomically(folder / REQUEST, certificates.signing_request(key).encode())
    return certificates.public_key(key)


def read_request(path: Path) -> Any:
    """The public key that a site asks to have signed."""
    text = _text(path)
    try:
        return certificates.requested_key(text)
    except InputError as error:
        raise InputError(f"cannot sign {path}: {error}. A site makes one with `hedgerow request`") from None


def accept(folder: Path, answer: Path) -> Credential:
    """Join the operator's answer and the key into a credential."""
    key, text = _waiting_key(folder), _text(answer)
    try:
        own, authority = x509.load_pem_x509_certificates(text.encode())
        own.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        raise InputError(f"{answer} is not a certificate from `hedgerow enroll --request`") from None
    if own.public_key() != certificates.public_key(key):
        raise InputError(f"{answer} answers another request than {folder / REQUEST}; send that one to the operator")
    certificate, issuer = (each.public_bytes(Encoding.PEM).decode() for each in (own, authority))
    credential = Credential(certificates.holder_of(certificate), certificate, key, issuer)
    credential.write(folder)
    for name in (KEY, REQUEST):
        (folder / name).unlink(missing_ok=True)
    return credential


def _waiting_key(folder: Path) -> str:
    if not (folder / KEY).exists():
        raise InputError(f"no key in {folder} awaits a certificate; make one with `hedgerow request {folder}`")
    try:
        certificates.public_key(key := _text(folder / KEY))
    except (ValueError, TypeError):
        raise InputError(f"{folder / KEY} is not a key; move it away, and make a new request") from None
    return key


def _text(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_MAX_BYTES).decode(errors="replace")

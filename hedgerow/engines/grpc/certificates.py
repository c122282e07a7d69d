"""Making and reading X.509 certificates. Keys and certificates are passed as PEM text."""

from datetime import datetime, timezone
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hedgerow.common.errors import InputError

# A federation's own authority signs this name for its server alone, so the server's host name does not matter.
SERVER_NAME = "hedgerow-server"
DAY = 86_400
# A board with no clock boots in 1970.
_START = datetime(1970, 1, 1, tzinfo=timezone.utc)
_PEM = serialization.Encoding.PEM
_AUTHORITIES = ("authority", "renewals")


def new_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()


def public_key(key: str) -> Any:
    return _private(key).public_key()


def certified_key(certificate: str) -> Any:
    return load(certificate).public_key()


def load(certificate: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificate.encode())


def issue(holder: str, public: Any, ends: float, issuer: str, issuer_key: str, enrolment: str | None = None) -> str:
    """A certificate for the `public` key. A renewal names the `enrolment` that it continues."""
    signer, is_authority = _private(issuer_key), holder in _AUTHORITIES
    end, serial = datetime.fromtimestamp(ends, timezone.utc), x509.random_serial_number()
    # In order: signing, four uses for enciphering and the like, signing certificates, and three more.
    usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, is_authority, False, False)
    builder = (
        x509.CertificateBuilder(_name(issuer), _name(holder, enrolment), public, serial, _START, end)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if holder == "server":
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
    if not is_authority:
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if holder == "server" else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM).decode()


def signing_request(key: str) -> str:
    builder = x509.CertificateSigningRequestBuilder(_name("client"))
    return builder.sign(_private(key), hashes.SHA256()).public_bytes(_PEM).decode()


def requested_key(request: object) -> Any:
    """Only the key is taken from a request. The name and the rights are the signer's choice."""
    try:
        parsed = x509.load_pem_x509_csr(str(request).encode())
        key, is_signed = parsed.public_key(), parsed.is_signature_valid
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InputError("it is not a certificate signing request in PEM form") from None
    if not is_signed:
        raise InputError("its signature does not match its key")
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise InputError("its key is not on the curve P-256")
    return key


def enrolment_of(certificate: str) -> str:
    """The serial number of the certificate that `enroll` issued. The roster knows a client by it through renewals."""
    parsed = load(certificate)
    continued = parsed.subject.get_attributes_for_oid(NameOID.SERIAL_NUMBER)
    return str(continued[0].value) if continued else f"{parsed.serial_number:x}"


def holder_of(certificate: str) -> str:
    names = load(certificate).subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value).removeprefix("hedgerow ") if names else ""


def end_of(certificate: str) -> float:
    """In Unix time."""
    return load(certificate).not_valid_after_utc.timestamp()


def date(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, timezone.utc):%Y-%m-%d %H:%M} UTC"


def fingerprint(public: Any) -> str:
    """For two people to compare by another route than the file took."""
    return x509.SubjectKeyIdentifier.from_public_key(public).digest.hex(" ", 2)


def _private(key: str) -> Any:
    return serialization.load_pem_private_key(key.encode(), None)


def _name(holder: str, enrolment: str | None = None) -> x509.Name:
    parts = {NameOID.COMMON_NAME: f"hedgerow {holder}", NameOID.SERIAL_NUMBER: enrolment}
    return x509.Name([x509.NameAttribute(kind, text) for kind, text in parts.items() if text])

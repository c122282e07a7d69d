"""Credentials through their lives, at a real server with real TLS."""

import json
import shutil
import stat
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest
from commands import until
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.verification import PolicyBuilder, Store
from federations import in_thread

from hedgerow.client.participant import Reply
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.engines.grpc import certificates, enrolment, reaching, wire
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.certificates import DAY
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.credentials import Credential, Register, read_renewals
from hedgerow.engines.grpc.enrolment import enroll, renew_server
from hedgerow.engines.grpc.grid import StreamGrid
from hedgerow.engines.grpc.keeper import Keeper
from hedgerow.engines.grpc.server import StreamServer
from hedgerow.engines.grpc.stream import open_stream
from hedgerow.runs.event_log import read_log

KEYS, FIRST = Path("keys"), Path("keys/client-0")


class Idle:
    client = 0

    def handle(self, kind, arrays, config):
        return Reply()


@pytest.fixture
def serve():
    servers = []

    def start(folder=KEYS / "server"):
        Path("run").mkdir(exist_ok=True)
        servers.append(StreamServer(Address("127.0.0.1", 0), 3, 10_000, folder, run=Path("run")))
        return servers[-1]

    yield start
    for server in servers:
        StreamGrid(server).dismiss()
        server.stop()


def join(server, credential):
    earlier = set(server.links().values())
    ended = in_thread(take_part, Idle(), server.address, credential, 0)
    until(lambda: set(server.links().values()) - earlier or ended.done())
    return ended.result() if ended.done() else ended


def events(kind):
    return [event for event in read_log(Path("run")) if event["event"] == kind]


def stored(folder=FIRST):
    return Credential.read(folder, "client")


def test_an_independent_verifier_accepts_the_certificates_even_in_1970():
    enroll(KEYS, 1)
    own = Credential.read(KEYS / "server", "server")
    for moment in (datetime(1970, 1, 1, 0, 1), datetime.now()):
        policy = PolicyBuilder().store(Store([certificates.load(own.authority)])).time(moment)
        policy.build_server_verifier(x509.DNSName("hedgerow-server")).verify(certificates.load(own.certificate), [])
    ends = (stored().ends, own.ends, certificates.end_of(own.authority))
    assert [round((end - time.time()) / DAY) for end in ends] == [365, 3 * 365, 3650]


def test_a_client_renews_with_a_new_key_and_revocation_survives_it(serve):
    enroll(KEYS, 1, days=30)
    # The server has neither the authority's key nor a way back to the operator's roster.
    shutil.copytree(KEYS / "server", "copy")
    server, first = serve(Path("copy")), stored()
    ended = join(server, Keeper.open(FIRST))
    assert stored() == first
    enroll(KEYS, days=365)
    shutil.copy(KEYS / "server/roster.json", "copy")
    assert until(lambda: events("renewed"))[0]["client"] == 0
    renewed = stored()
    assert renewed.key != first.key and renewed.ends > time.time() + 364 * DAY and not ended.done()
    assert stat.S_IMODE((FIRST / "credential.json").stat().st_mode) == 0o600
    until(lambda: Register.read(Path("copy")).ends(read_renewals(Path("copy"))) == {0: renewed.ends})

    restarted = serve()
    ended = join(restarted, renewed)
    enroll(KEYS, revoke=[0])
    assert not restarted.links() and "revoked" in str(ended.exception(30))
    enroll(KEYS, add=[0])
    for credential in (first, renewed):
        with pytest.raises(InputError, match=r"revoked.*enroll --add 0"):
            join(restarted, credential)
    until(lambda: len(events("enrolled")) == 2 and events("left"))
    story = [event["event"] for event in read_log(Path("run"))]
    assert [e for e in story if e != "left"] == [
        "enrolled",
        "joined",
        "renewed",
        "joined",
        "revoked",
        "enrolled",
        "refused",
        "refused",
    ]


def test_a_credential_that_cannot_be_replaced_is_renewed_in_the_state_folder(serve):
    enroll(KEYS, 1, days=1)
    enroll(KEYS, days=365)
    # Root could write past permissions, but not past a folder that is in the way.
    (FIRST / ".credential.json.partial").mkdir()
    first = stored()
    join(serve(), Keeper.open(FIRST))
    until(lambda: events("renewed"))
    assert stored() == first and Keeper.open(FIRST).credential.ends > time.time() + 364 * DAY
    (FIRST / ".credential.json.partial").rmdir()
    enroll(KEYS, add=[0], days=2)
    assert Keeper.open(FIRST).credential == stored()


def test_an_expired_credential_is_cut_off_and_refused(serve, monkeypatch):
    enroll(KEYS, 1)
    server = serve()
    ended, later = join(server, stored()), time.time() + 366 * DAY
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        assert list(server.admission.expiring()) == ["client-0"] and not server.links()
    assert "credential expired on" in str(ended.exception(30))
    enroll(KEYS, add=[0], days=-1)
    with pytest.raises(HedgerowError, match=r"credential expired on .* --add 0"):
        join(server, Keeper.open(FIRST))
    assert not events("renewed")


def test_a_renewal_gives_only_the_senders_own_seat_and_survives_junk(serve, caplog):
    enroll(KEYS, 2, days=1)
    enroll(KEYS, days=365)
    server, key = serve(), certificates.new_key()
    name = x509.Name.from_rfc4514_string("CN=hedgerow client-1")
    builder = x509.CertificateSigningRequestBuilder(name).add_extension(x509.BasicConstraints(True, None), True)
    greedy = builder.sign(serialization.load_pem_private_key(key.encode(), None), hashes.SHA256())
    for request in ("junk", greedy.public_bytes(serialization.Encoding.PEM).decode()):
        with open_stream(server.address, stored()) as (requests, replies):
            for values in ({wire.RENEWS: True}, {wire.SIGNING_REQUEST: request}):
                next(requests)
                replies.put(wire.encode_response("query", wire.Response(values=values)))
            if request == "junk":
                until(lambda: "did not renew" in caplog.text)
            else:
                issued = certificates.load(wire.decode_request(next(requests)).config[wire.CERTIFICATE])
    assert "CN=hedgerow client-0" in issued.subject.rfc4514_string()
    assert not issued.extensions.get_extension_for_class(x509.BasicConstraints).value.ca


def test_a_server_cannot_spoil_a_credential_or_swap_its_authority():
    enroll(KEYS, 1)
    enroll(Path("other"), 1)
    keeper, first, foreign = Keeper.open(FIRST), stored(), stored(Path("other/client-0"))

    def answer(certificate):
        return keeper.respond(
            wire.Request("query", config={"certificate": certificate, "authority": foreign.authority})
        )

    def offer():
        response = keeper.respond(wire.Request("query", config={"renew": True}))
        return certificates.requested_key(response.values["signing-request"])

    for junk in ("junk", foreign.certificate):
        offer()
        assert answer(junk).error and stored() == first
    own = certificates.enrolment_of(first.certificate)
    assert answer(certificates.issue("client-1", offer(), first.ends + 1, "renewals", foreign.key, own)).error
    assert not answer(certificates.issue("client-0", offer(), first.ends + 1, "renewals", foreign.key, own)).error
    assert stored().authority == first.authority


def test_the_server_and_the_authority_are_extended_and_clients_learn_of_it(serve, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(enrolment, "AUTHORITY_DAYS", 100)
        patch.setattr(enrolment, "SERVER_DAYS", -1)
        enroll(KEYS, 1, days=1)
        with pytest.raises(InputError, match=r"server's certificate expired .* --renew-server"):
            serve()
        patch.setattr(enrolment, "SERVER_DAYS", 50)
        renew_server(KEYS)
        assert serve().admission.expiring().keys() == {"server", "authority"} and "--renew-server" in caplog.text
    renew_server(KEYS)
    enroll(KEYS, days=365)
    join(server := serve(), Keeper.open(FIRST))
    until(lambda: events("renewed"))
    assert certificates.end_of(stored().authority) > time.time() + 3649 * DAY and not server.admission.expiring()
    renew_server(KEYS)
    join(serve(), stored())


def test_a_site_makes_its_own_key(serve, hedgerow):
    asked = hedgerow("request site")
    key = Path("site/key.pem").read_text()
    assert hedgerow("request site") == asked
    signed = hedgerow("enroll keys --add 2 --request site/request.pem")
    assert asked.partition("fingerprint is ")[2][:49] in signed
    assert not any(key.splitlines()[1] in path.read_text() for path in KEYS.rglob("*.*"))
    hedgerow("request elsewhere")
    assert "another request" in hedgerow("request elsewhere --accept keys/client-2/certificate.pem", 2)
    assert "not a certificate" in hedgerow("request site --accept site/request.pem", 2)
    assert "not a certificate signing request" in hedgerow("enroll keys --add 1 --request site/key.pem", 2)
    assert "--add ID" in hedgerow("enroll keys --request site/request.pem", 2)
    accepted = hedgerow("request site --accept keys/client-2/certificate.pem")
    assert accepted.partition("fingerprint is ")[2][:49] in signed and stored(Path("site")).key == key
    join(server := serve(), Keeper.open(Path("site")))
    assert list(server.links()) == [2]


def as_released(folder):
    """A federation as 0.2.0 wrote it: no end, no key identifiers, and only the clients in the roster."""
    pem, keys = serialization.Encoding.PEM, {}
    span = datetime(1970, 1, 1, tzinfo=timezone.utc), datetime(9999, 12, 31, tzinfo=timezone.utc)
    for holder in ("authority", "server", "client-0"):
        key = keys[holder] = ec.generate_private_key(ec.SECP256R1())
        names = (x509.Name.from_rfc4514_string(f"CN=hedgerow {each}") for each in ("authority", holder))
        builder = x509.CertificateBuilder(*names, key.public_key(), serial := x509.random_serial_number(), *span)
        builder = builder.add_extension(x509.BasicConstraints(holder == "authority", None), True)
        if holder == "server":
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("hedgerow-server")]), False)
        certificate = builder.sign(keys["authority"], hashes.SHA256()).public_bytes(pem).decode()
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
        folder.mkdir(exist_ok=True)
        Credential(holder, certificate, private, keys.setdefault("root", certificate)).write(folder / holder)
    (folder / "server/roster.json").write_text(json.dumps({"format_version": 1, "clients": {"0": f"{serial:x}"}}))


def test_stored_credentials_work_beside_new_ones(serve, hedgerow):
    as_released(KEYS)
    first, server = stored(), serve()
    join(server, Keeper.open(FIRST))
    assert "no end, until --add replaces them: 0" in hedgerow("enroll keys --add 1 --days 1")
    hedgerow("enroll keys --days 365 --renew-server")
    join(server, Keeper.open(KEYS / "client-1"))
    assert [event["client"] for event in until(lambda: events("renewed"))] == [1] and stored() == first
    restarted = serve()
    for folder in (FIRST, KEYS / "client-1"):
        join(restarted, stored(folder))
    with reaching.connect(restarted.address) as connection:
        assert "federation's server" in reaching.shake_hands(connection, first)

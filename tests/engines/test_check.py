"""`hedgerow check` at a real server. Each failure names its step, and says what to do."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import free_port, until
from federations import in_thread
from traffic import Relay, WebProxy

from hedgerow.client.participant import Participant
from hedgerow.common import budget, protocol
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.credentials import Credential
from hedgerow.engines.grpc.enrolment import enroll
from hedgerow.engines.grpc.grid import StreamGrid
from hedgerow.engines.grpc.server import StreamServer

OWN = "--credential keys/client-0 --data d.npz --device cpu"


@pytest.fixture
def settings():
    return {"dataset": "on-device:features=6,classes=2"}


@pytest.fixture
def server(settings):
    enroll(Path("keys"), 3)
    np.savez("d.npz", x=np.random.default_rng(0).normal(size=(2000, 6)).astype("f4"), y=np.arange(2000) % 2)
    told = {"briefing": lambda clients: {protocol.SETTINGS: json.dumps(settings)}}
    server = StreamServer(Address("127.0.0.1", 0), 2, 10_000, Path("keys/server"), **told)
    yield server
    StreamGrid(server).dismiss()
    server.stop()


@pytest.fixture
def failure(hedgerow, server):
    def find(options, address=server.address):
        (line,) = (line for line in hedgerow(f"check --server {address} {options}", 1).splitlines() if "FAILED" in line)
        return " ".join(line.split()[1:])

    return find


def test_a_ready_site_sends_no_data_takes_no_seat_and_spends_no_budget(server, hedgerow):
    in_thread(take_part, Participant(0, "cpu"), server.address, Credential.read(Path("keys/client-0"), "client"), 0)
    seated = until(server.links)
    with Relay(server.address) as relay:
        output = hedgerow(f"check --server {relay.address} {OWN} --privacy-clip 1 --privacy-noise 1 --privacy-rounds 1")
        # Two handshakes. The data has 48 kB, and an update would add 2.3 kB.
        assert relay.bytes_up < 5000
    assert output.count("ok  ") == 9 and "1,600 samples" in output and "is ready" in output
    assert server.links() == seated and not budget.read_ledger()


def test_the_way_to_the_server(failure):
    assert failure(OWN, f"127.0.0.1:{free_port()}").startswith("address nothing listens")
    assert failure("--id 0").startswith("TLS the server uses TLS")
    enroll(Path("other"), 1)
    assert "TLS the certificate at this address is not" in failure("--credential other/client-0")
    bare = StreamServer(Address("127.0.0.1", 0), 1, 10_000, None)
    try:
        assert "started with --credentials" in failure(OWN, bare.address)
    finally:
        bare.stop()


def test_proxies(server, failure, hedgerow, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("grpc_proxy", f"127.0.0.1:{free_port()}")
    assert failure(OWN, "federation.invalid").startswith("proxy cannot reach the proxy")
    with WebProxy(server.address) as proxy:
        monkeypatch.setenv("grpc_proxy", f"{proxy.address}")
        assert "a name and a password" in failure(OWN, "federation.invalid")
        monkeypatch.setenv("grpc_proxy", f"http://me:p%40ss@{proxy.address}")
        assert "p%40ss" not in hedgerow(f"check --server federation.invalid {OWN}")


def test_credentials(failure):
    assert failure("--credential absent.json").startswith("credential cannot read")
    assert "not among this run's 2 clients" in failure("--credential keys/client-2")
    enroll(Path("keys"), revoke=[0])
    assert "revoked; the operator can issue" in failure(OWN)
    enroll(Path("keys"), add=[0], days=-1)
    assert failure(OWN).startswith("admission the credential expired on")


def test_versions_data_and_memory(failure, settings, monkeypatch):
    settings["from_a_later_release"] = 1
    assert failure(OWN).startswith("versions") and "Install" in failure(OWN)
    del settings["from_a_later_release"]
    np.savez("narrow.npz", x=np.ones((20, 5), "f4"), y=np.arange(20) % 2)
    assert failure("--credential keys/client-0 --data narrow.npz").startswith("data ")
    monkeypatch.setattr("hedgerow.engines.grpc.checking.free_host_memory", lambda: -(10**9))
    assert failure(OWN).startswith("memory a client needs")

"""Bad guests at a real server. In each test the honest clients finish."""

import contextlib
import dataclasses
import json
import resource
import socket
import stat
import sys
from pathlib import Path

import grpc
import pytest
import torch
from commands import records, until
from federations import Gate, Site, in_thread

from hedgerow.client.participant import Participant
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.engines.grpc import wire
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.credentials import Credential, read_roster
from hedgerow.engines.grpc.enrolment import enroll
from hedgerow.engines.grpc.grid import StreamGrid
from hedgerow.engines.grpc.server import StreamServer
from hedgerow.engines.grpc.stream import open_stream

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the server's peak memory from /proc")

GREETING = wire.encode_response("query", wire.Response(values={"client": 0}))


class Held:
    """Four seats; clients 1 to 3 are honest, and the run waits in round 3 until `finish`."""

    def __init__(self, commands, secure=True, **process):
        self.site, self.gate = Site(commands, 4, secure), Gate(3)
        self.site.serve("--strategy median --rounds 6", **process)
        self.honest = [self.site.join(client, kind=self.gate.Held) for client in (1, 2, 3)]
        self.first = self.site.join(0)
        assert self.gate.reached.wait(120)
        self.peak = self.site.peak_megabytes()

    def finish(self):
        assert self.site.peak_megabytes() < self.peak + 50
        self.gate.opened.set()
        self.site.server.ends_with(0)
        assert [client.result(30) for client in self.honest] == [None] * 3
        lines = records("run")
        assert [line["skipped"] for line in lines] == [None] * 6
        assert all(line["dropped"].keys() <= {"0"} for line in lines)
        return lines


def fate(address, credential, *messages):
    """Send `messages` on a new stream, and return the status that ends it."""
    with open_stream(address, credential) as (requests, replies), pytest.raises(grpc.RpcError) as caught:
        for message in messages:
            replies.put(message)
        list(requests)
    return caught.value.code()


def test_strangers_and_impostors(commands):
    run = Held(commands)
    address, genuine = run.site.address, run.site.credential(0)
    enroll(Path("other"), 1)
    foreign = Credential.read(Path("other/client-0"), "client")
    silent_sockets = [socket.create_connection(address, timeout=30) for _ in range(100)]

    junk = [b"x" * 10_000] * 1000
    assert fate(address, None, *junk) == grpc.StatusCode.UNAVAILABLE
    wrong = dataclasses.replace(foreign, authority=genuine.authority)
    assert fate(address, wrong, *junk) == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(InputError, match="does not have the certificate"):
        take_part(Participant(0, torch.device("cpu")), address, foreign, 30)
    with pytest.raises(HedgerowError, match="pass this client's with --credential"):
        take_part(Participant(0, torch.device("cpu")), address, None, 0.5)
    assert all(not line["dropped"] for line in run.finish())
    for connection in silent_sockets:
        connection.close()


def test_silent_connections_and_streams_are_closed(monkeypatch):
    monkeypatch.setattr("hedgerow.engines.grpc.server.GREETING_SECONDS", 1)
    enroll(Path("keys"), 1)
    server = StreamServer(Address("127.0.0.1", 0), 1, 1000, Path("keys/server"))
    try:
        with socket.create_connection(server.address, timeout=30) as silent:
            own = Credential.read(Path("keys/client-0"), "client")
            until(lambda: fate(server.address, own) == grpc.StatusCode.DEADLINE_EXCEEDED)
            assert silent.recv(1) == b""
    finally:
        server.stop()


def test_strangers_cannot_use_up_the_servers_files(commands):
    run = Held(commands, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)))
    with contextlib.ExitStack() as sockets:
        for _ in range(300):
            sockets.enter_context(socket.create_connection(run.site.address))
        assert all(not line["dropped"] for line in run.finish())


def test_the_rounds_pause_while_the_roster_is_unreadable(commands, hedgerow):
    run = Held(commands)
    enroll(run.site.folder, revoke=[0])
    roster = run.site.folder / "server" / "roster.json"
    whole = roster.read_bytes()
    roster.write_text("{")
    run.gate.opened.set()
    until(lambda: "the rounds pause" in run.site.server.output and "Paused after round 3" in hedgerow("status run"))
    assert fate(run.site.address, run.site.credential(1), GREETING) == grpc.StatusCode.UNAVAILABLE
    assert len(records("run")) == 3
    roster.write_bytes(whole)
    assert [line["dropped"] for line in run.finish()[3:]] == [{"0": "not connected"}] * 3


def test_a_roster_that_stays_unreadable_ends_the_wait():
    enroll(Path("keys"), 1)
    server = StreamServer(Address("127.0.0.1", 0), 1, 1000, Path("keys/server"))
    try:
        Path("keys/server/roster.json").unlink()
        with pytest.raises(HedgerowError, match=r"cannot read .*roster.json.* --resume"):
            StreamGrid(server, patience=0.2).get_node_ids()
    finally:
        server.stop()


def test_a_stopped_server_does_not_miss_its_roster(caplog):
    enroll(Path("keys"), 1)
    server = StreamServer(Address("127.0.0.1", 0), 1, 1000, Path("keys/server"))
    server.stop()
    Path("keys/server/roster.json").unlink()
    assert server.expected() == {0} and not caplog.text


def test_revoking_in_a_running_server(commands):
    run = Held(commands)
    old = run.site.credential(0)
    enroll(run.site.folder, revoke=[0])
    assert fate(run.site.address, old, GREETING) == grpc.StatusCode.PERMISSION_DENIED
    lines = run.finish()
    with pytest.raises(InputError, match="revoked"):
        run.first.result(30)
    assert lines[-1]["dropped"] == {"0": "not connected"}


def test_a_replaced_credential_is_admitted_and_the_old_one_is_not(commands):
    run = Held(commands)
    old = run.site.credential(0)
    enroll(run.site.folder, add=[0])
    assert fate(run.site.address, old, GREETING) == grpc.StatusCode.PERMISSION_DENIED
    second = run.site.join(0)
    assert isinstance(run.first.exception(30), InputError)
    assert not run.finish()[-1]["dropped"]
    assert second.result(30) is None


def test_one_credential_is_one_vote_whatever_it_claims(commands):
    run = Held(commands)
    claims = [Participant(client, torch.device("cpu")) for client in (0, 1, 2, 3) * 3]
    copies = [run.first, *(in_thread(take_part, p, run.site.address, run.site.credential(0), 30) for p in claims)]
    until(lambda: sum(not copy.done() for copy in copies) == 1)
    assert all("took its place" in str(copy.exception()) for copy in copies if copy.done())
    assert all(len(line["trust"]) == 4 for line in run.finish())


@pytest.mark.parametrize("secure", [True, False])
@pytest.mark.slow
def test_floods_and_oversized_replies(commands, secure):
    run = Held(commands, secure)
    address, credential = run.site.address, run.site.credential(0)
    cut_off = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.CANCELLED)
    assert fate(address, credential, GREETING, *[b"x" * 20_000] * 50_000) in cut_off
    assert fate(address, credential, b"\xff" * 100) == grpc.StatusCode.INVALID_ARGUMENT
    for size in (30_000, 300 * 2**20):
        fate(address, credential, bytes(size))
    assert run.finish()[-1]["dropped"] == {"0": "not connected"}


def test_a_client_certificate_cannot_serve():
    enroll(Path("credentials"), 2)
    stolen = dataclasses.replace(Credential.read(Path("credentials/client-1"), "client"), holder="server")
    stolen.write(Path("credentials/server"))
    server = StreamServer(Address("127.0.0.1", 0), 2, 10_000, Path("credentials/server"))
    try:
        assert (
            fate(server.address, Credential.read(Path("credentials/client-0"), "client")) == grpc.StatusCode.UNAVAILABLE
        )
    finally:
        server.stop()


def test_enrolment_is_private_repeatable_and_versioned():
    folder = Path("credentials")
    first = enroll(folder, 3)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*.json")} == {0o600}
    assert enroll(folder, revoke=[1]) == first | {1: None}
    grown = enroll(folder, 4)
    assert grown == read_roster(folder / "server") == first | {1: None, 3: grown[3]}
    with pytest.raises(InputError, match="not enrolled"):
        enroll(folder, revoke=[9])
    with pytest.raises(InputError, match="a client's is needed"):
        Credential.read(folder / "server", "client")

    path = folder / "client-0" / "credential.json"
    content = json.loads(path.read_text())
    for change, message in (({"format_version": 2}, "format version 2"), ({"key": "?"}, "not a whole")):
        path.write_text(json.dumps(content | change))
        with pytest.raises(InputError, match=message):
            Credential.read(path, "client")

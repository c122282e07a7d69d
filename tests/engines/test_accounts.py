"""A server and a client with no credentials, on a host that they share with another account."""

import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import free_port, until
from federations import in_thread
from traffic import Relay

from hedgerow.client.participant import Participant
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.engines.grpc import accounts
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.grid import StreamGrid
from hedgerow.engines.grpc.server import StreamServer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists the owners of sockets")
as_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root can act as another account")

NOBODY = 65534
HOSTS = ["127.0.0.1", "127.0.0.2", "::1", "localhost"]
# A relay for one connection. It makes the socket on one side as another account, and prints its port.
RELAY = f"""
import os, select, socket, sys

host, port, foreign = sys.argv[1], int(sys.argv[2]), sys.argv[3]
own = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
os.seteuid({NOBODY} if foreign == "listener" else 0)
door = socket.create_server((own[4][0], 0), family=own[0])
print(door.getsockname()[1], flush=True)
near = door.accept()[0]
os.seteuid(0)
os.seteuid({NOBODY} if foreign == "caller" else 0)
far = socket.create_connection((host, port))
while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
    (far if source is near else near).sendall(data)
"""


@pytest.fixture
def serve():
    servers = []

    def start(host, insecure=False):
        if host == "::1" and not has_ipv6():
            pytest.skip("no IPv6")
        servers.append(StreamServer(Address(host, 0), 1, 10_000, None, insecure))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def relay():
    relays = []

    def start(address, foreign):
        command = [sys.executable, "-S", "-c", RELAY, address.host, str(address.port), foreign]
        relays.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        return Address(address.host, int(relays[-1].stdout.readline()))

    yield start
    for process in relays:
        with process:
            process.kill()


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def join(address, insecure=False, patience=30):
    return in_thread(take_part, Participant(0, torch.device("cpu")), address, None, patience, insecure)


def assert_seated(server, client):
    until(lambda: server.links() or client.done())
    assert list(server.links()) == [0], client.result()
    StreamGrid(server).dismiss()
    assert client.result(30) is None


@pytest.mark.parametrize("host", HOSTS)
def test_the_own_account_joins(serve, host):
    server = serve(host)
    assert_seated(server, join(server.address))


def test_the_own_account_joins_by_another_name_a_relay_and_past_a_proxy(serve, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    for listen, call in (("localhost", "127.0.0.1"), ("127.0.0.1", "localhost")):
        server = serve(listen)
        assert_seated(server, join(Address(call, server.address.port)))
    server = serve("127.0.0.1")
    assert_seated(server, join(Relay(server.address).address))


@as_root
@pytest.mark.parametrize("host", HOSTS)
def test_another_accounts_client_is_refused(serve, relay, host, caplog):
    server = serve(host)
    with pytest.raises(InputError, match="admits only its own account"):
        join(relay(server.address, "caller"), insecure=True).result(30)
    assert not server.links() and f"user id {NOBODY}" in caplog.text


@as_root
@pytest.mark.parametrize("host", HOSTS)
def test_a_client_answers_nothing_to_another_accounts_listener(serve, relay, host, monkeypatch):
    monkeypatch.setattr(Participant, "handle", lambda *_: pytest.fail("it answered"))
    with pytest.raises(InputError, match=rf"another account \(user id {NOBODY}\) listens"):
        join(relay(serve(host).address, "listener")).result(30)


@as_root
def test_insecure_admits_and_trusts_any_account(serve, relay):
    server = serve("127.0.0.1", insecure=True)
    assert_seated(server, join(relay(server.address, "caller")))
    server = serve("127.0.0.1")
    assert_seated(server, join(relay(server.address, "listener"), insecure=True))


def test_a_closed_socket_belongs_to_nobody():
    with socket.create_server(("127.0.0.1", 0)) as door, socket.create_connection(door.getsockname()) as caller:
        end, facing = Address(*caller.getsockname()), Address(*door.getsockname())
        with door.accept()[0] as taken:
            assert accounts.strangers_at(end, facing) == set()
            assert accounts.strangers_at(end, facing._replace(host="127.0.0.2")) is None
            caller.close()
            select.select([taken], [], [], 30)
            assert accounts.strangers_at(end, facing) is None


@pytest.mark.parametrize("blind", ["server", "client"])
def test_a_system_that_names_no_owner_admits_nobody(serve, monkeypatch, blind):
    monkeypatch.setattr(accounts, "_TABLES", Path("absent"))
    server = serve("127.0.0.1", insecure=blind != "server")
    with pytest.raises(HedgerowError, match=r"cannot tell .* --insecure"):
        join(server.address, insecure=blind != "client", patience=2).result(30)
    assert not server.links()

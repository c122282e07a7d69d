"""Thin, dead and broken links, through real relays. Time runs faster here: a link is dead after 2.8 s, not 28."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from commands import until
from federations import in_thread
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, RecordDict
from traffic import Relay, WebProxy

from hedgerow.client.participant import Reply
from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.engines.grpc import liveness, pacing, wire
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.credentials import Credential
from hedgerow.engines.grpc.enrolment import enroll
from hedgerow.engines.grpc.grid import StreamGrid
from hedgerow.engines.grpc.proxies import proxy_for
from hedgerow.engines.grpc.server import StreamServer
from hedgerow.engines.grpc.stream import open_stream

DEAD = 2.8


class Echo:
    """A participant that sends back what it is sent, once `released`."""

    def __init__(self, client):
        self.client, self.asked, self.released = client, threading.Event(), threading.Event()
        self.released.set()

    def handle(self, kind, arrays, config):
        if kind == "train":
            self.asked.set()
            assert self.released.wait(60)
        return Reply(dict(arrays))


class Fleet(ExitStack):
    def __init__(self, clients=8):
        super().__init__()
        enroll(Path("keys"), clients)
        self.server = StreamServer(Address("127.0.0.1", 0), clients, 2**25, Path("keys/server"))
        self.callback(self.server.stop)
        self.grid = StreamGrid(self.server)

    def credential(self, client):
        return Credential.read(Path(f"keys/client-{client}"), "client")

    def join(self, client, patience=20, **link):
        relay, echo = self.enter_context(Relay(self.server.address, **link)), Echo(client)
        echo.ended = in_thread(take_part, echo, relay.address, self.credential(client), patience)
        until(lambda: client in self.server.links())
        return relay, echo

    def __exit__(self, *error):
        self.grid.dismiss()
        return super().__exit__(*error)


def request(size):
    return RecordDict({"arrays": ArrayRecord({"w": Array(np.ones(size, np.uint8))}), "config": ConfigRecord()})


def echoed(answer):
    return answer["arrays"]["w"].numpy().size


@pytest.fixture
def fleet():
    with Fleet() as made:
        yield made


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(liveness, "DEAD_SECONDS", DEAD)
    with Fleet() as made:
        yield made


@pytest.mark.slow
def test_a_link_that_delivers_is_never_cut(hurried):
    """Each transfer takes over twice as long as a dead link is given, whether it waits in the sender or on the way."""
    size, rate = 600_000, 90_000
    links = [{"down": rate}, {"up": rate}, {"down": rate, "buffer": 8192}, {"up": rate, "buffer": 8192}, {}, {}]
    relays, echoes = zip(*(hurried.join(client, **link) for client, link in enumerate(links)), strict=True)
    # Client 4 trains for as long, and client 5 is not asked.
    echoes[4].released.clear()
    threading.Timer(size / rate, echoes[4].released.set).start()
    answers = hurried.grid.exchange("train", dict.fromkeys(range(5), request(size)), 120)
    assert [echoed(answers[client]) for client in range(5)] == [size] * 5
    assert [relay.connections for relay in relays] == [1] * 6


@pytest.mark.slow
def test_both_ends_notice_a_dead_link_whatever_it_was_doing(hurried):
    huge = request(2**24)

    def die(client, moment):
        rates = {"downloading": {"down": 10**6}, "uploading": {"up": 10**6}}.get(moment, {})
        relay, echo = hurried.join(client, patience=0, buffer=8192, **rates)
        link, grid = hurried.server.links()[client], StreamGrid(hurried.server)
        if moment == "training":
            echo.released.clear()
        if moment in ("downloading", "training", "uploading"):
            grid.send("train", {client: huge}, 120)
            until(lambda: relay.bytes_down > 10**5 if moment == "downloading" else echo.asked.is_set())
            until(lambda: moment != "uploading" or relay.bytes_up > 10**5)
        relay.stall()
        died = time.monotonic()
        # A write that begins late, and sticks, must not restart the clock.
        time.sleep(DEAD * 0.6)
        echo.released.set()
        if moment == "about to be asked":
            grid.send("train", {client: huge}, 120)
        until(lambda: link.verdict and echo.ended.done(), seconds=20)
        assert isinstance(echo.ended.exception(), HedgerowError)
        assert moment == "idle" or isinstance(grid.receive(0)[client], Error)
        return time.monotonic() - died

    moments = ["idle", "about to be asked", "downloading", "training", "uploading"]
    with ThreadPoolExecutor(len(moments)) as pool:
        # With room for a busy machine. benchmarks/bench_fleet.py gives the real times.
        assert max(pool.map(die, range(len(moments)), moments)) < 2 * DEAD + 2


def test_a_client_comes_back_after_a_drop_and_outlasts_a_pause(fleet):
    relay, _ = fleet.join(0, down=10**5)
    fleet.grid.send("train", {0: request(10**6)}, 60)
    until(lambda: relay.bytes_down > 10**4)
    relay.drop()
    assert "broke" in fleet.grid.receive(30)[0].reason
    until(fleet.server.links)
    relay.stall()
    threading.Timer(0.3, relay.resume).start()
    assert echoed(fleet.grid.exchange("train", {0: request(10**4)}, 60)[0]) == 10**4
    assert relay.connections == 2


def test_requests_stay_out_across_rounds_and_each_is_reported_once(fleet):
    echoes = [fleet.join(client)[1] for client in range(4)]
    for echo in echoes[1:]:
        echo.released.clear()
    fleet.grid.send("train", dict.fromkeys((0, 1, 2), request(10)), 60)
    assert list(fleet.grid.receive(30)) == [0] and fleet.grid.receive(0) == {}
    fleet.grid.send("train", {7: request(10)}, 60)
    assert fleet.grid.receive(30)[7].reason == "not connected"
    fleet.grid.send("train", {3: request(10)}, 0.1)
    assert fleet.grid.receive(30) == {3: None}
    echoes[1].released.set()
    assert echoed(fleet.grid.receive(30)[1]) == 10
    # Client 2 is still training when the run ends.
    fleet.grid.dismiss(linger=True)
    assert not fleet.server.links()
    echoes[2].released.set()
    assert [echo.ended.result(30) for echo in echoes[:3]] == [None] * 3


def test_a_connection_that_reads_nothing_is_hung_up_on(fleet):
    fleet.join(0, buffer=8192, down=10**4)
    assert fleet.grid.exchange("train", {0: request(2**24)}, 0.2) == {}
    until(lambda: not fleet.server._everyone(), seconds=20)


def test_a_client_without_beats_is_sent_none_and_one_cannot_flood_with_them(fleet):
    for beats in (False, True):
        with open_stream(fleet.server.address, fleet.credential(int(beats))) as (requests, replies):
            next(requests)
            replies.put(wire.encode_response("query", wire.Response(values={wire.BEATS: beats})))
            link = until(lambda client=int(beats): fleet.server.links().get(client))
            reply = link.ask(bytes(10**4))
            assert next(requests) == (wire.NOTICE if beats else bytes(10**4))
            for _ in range(100 if beats else 0):
                replies.put(wire.BEAT)
            assert not beats or "without being asked" in str(reply.exception(30))


def test_transfers_take_turns_and_slow_ones_hold_up_nobody(monkeypatch):
    async def most_at_once(size, ends_alone):
        pacer, active, counts, everyone = pacing.Pacer(), set(), [], asyncio.Event()

        async def transfer(number):
            async with pacer.turn(size):
                active.add(number)
                counts.append(len(active))
                if len(counts) == 40:
                    everyone.set()
                await (asyncio.sleep(0.001) if ends_alone else everyone.wait())
                active.remove(number)

        await asyncio.wait_for(asyncio.gather(*map(transfer, range(40))), 30)
        return max(counts)

    monkeypatch.setattr(pacing, "TURN_SECONDS", 60)
    assert [asyncio.run(most_at_once(size, True)) for size in (2**10, 2**23, 2**30)] == [40, 8, 4]
    monkeypatch.setattr(pacing, "TURN_SECONDS", 0.01)
    assert asyncio.run(most_at_once(2**30, False)) == 40


@pytest.fixture
def proxies(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch.setenv


def test_a_client_joins_through_a_proxy_and_names_one_that_refuses(fleet, proxies):
    proxy, far = fleet.enter_context(WebProxy(fleet.server.address)), Address("federation.invalid", 9092)
    proxies("HTTPS_PROXY", f"me:secret@{proxy.address}")
    with pytest.raises(HedgerowError, match=r"through the proxy 127.0.0.1:\d+ \(from HTTPS_PROXY\).*407") as caught:
        take_part(Echo(0), far, fleet.credential(0), 0)
    assert "secret" not in str(caught.value)
    proxies("HTTPS_PROXY", f"http://me:p%40ss@{proxy.address}/")
    in_thread(take_part, Echo(0), far, fleet.credential(0), 20)
    until(fleet.server.links)
    assert proxy.heard.startswith(b"CONNECT federation.invalid:9092 ")
    fleet.join(1)
    assert proxy.connections == 1


@pytest.mark.parametrize(
    ("exceptions", "direct", "proxied"),
    [
        ("", "localhost 127.0.0.2 [::1]", "server 10.0.0.1"),
        ("*", "server 10.0.0.1", ""),
        (".example.org, server", "a.example.org example.org SERVER", "badexample.org myserver"),
        ("10.0.0.0/8,[fd00::1]", "10.1.2.3 [fd00::1]", "11.0.0.1 [fd00::2] server"),
        ("server:1", "server:1", "server:2"),
    ],
)
def test_the_exceptions_to_a_proxy(proxies, exceptions, direct, proxied):
    proxies("http_proxy", "proxy.invalid:3128")
    proxies("NO_PROXY", exceptions)
    assert [host for host in f"{direct} {proxied}".split() if proxy_for(Address.parse(host))] == proxied.split()


def test_a_proxy_that_cannot_be_used_is_not_bypassed_in_silence(proxies):
    proxies("https_proxy", "socks5://proxy.invalid:1080")
    with pytest.raises(InputError, match="add server to no_proxy"):
        proxy_for(Address("server", 1))

"""Clients and servers that crash, hang, come late, or ask for too much."""

import json
import sys
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from commands import model_gap, records, until
from federations import Gate, Site, in_thread

from hedgerow.client.participant import Participant
from hedgerow.common.errors import InputError
from hedgerow.engines.grpc import wire
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.enrolment import enroll
from hedgerow.engines.grpc.link import LinkClosed
from hedgerow.engines.grpc.server import StreamServer
from hedgerow.engines.grpc.stream import open_stream
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.server import stragglers
from hedgerow.tasks import Digits
from hedgerow.tasks.on_device import DataFile


@pytest.mark.slow
def test_clients_outlive_a_killed_server(commands):
    site, gate = Site(commands, 5), Gate(7)
    options = "--attack adaptive --byzantine 2 --rounds 12 --resume --set checkpoint_seconds=0"
    site.serve(options)
    clients = [site.join(client, "adaptive" if client < 2 else "none", gate.Held) for client in range(5)]
    assert gate.reached.wait(120)
    site.server.kill()
    site.server.wait()
    gate.opened.set()
    site.serve(options).ends_with(0)
    assert [client.result(30) for client in clients] == [None] * 5
    run_experiment(Config(clients=5, attack="adaptive", byzantine=2, rounds=12, device="cpu"), Path("local"))
    assert model_gap("run", "local") < 1e-5
    assert [line["round"] for line in records("run")] == list(range(1, 13))


@pytest.mark.slow
def test_a_hung_client_costs_one_timeout_and_a_late_one_joins(commands):
    site, hang, later = Site(commands, 5), Gate(2), Gate(4)
    site.serve("--strategy trimmed-mean:f=1 --rounds 6 --set round_timeout=6 --set join_timeout=2")
    clients = [site.join(0, kind=hang.Held), *(site.join(client, kind=later.Held) for client in (1, 2, 3))]
    assert later.reached.wait(120)
    hang.opened.set()
    clients.append(site.join(4))
    threading.Timer(2, later.opened.set).start()
    assert "going on without clients 4" in site.server.ends_with(0)
    dropped = [line["dropped"] for line in records("run")]
    assert dropped[1] == {"0": "no reply", "4": "not connected"}
    assert dropped[2] == {"0": "not connected", "4": "not connected"}
    assert dropped[5] == {}
    assert [client.result(30) for client in clients] == [None] * 5


@pytest.mark.slow
def test_a_client_that_keeps_timing_out_is_rested_and_a_revoked_one_is_not_awaited(commands):
    class Stalling(Participant):
        def handle(self, kind, arrays, config):
            time.sleep(2.2 * (kind == "train"))
            return super().handle(kind, arrays, config)

    site = Site(commands, 5)
    enroll(site.folder, revoke=[4])
    site.serve("--rounds 100000 --set round_timeout=2 --set join_timeout=1000")
    for client in range(4):
        site.join(client, kind=Participant if client else Stalling, patience=1)
    until(lambda: any("repeated timeouts" in line["dropped"]["0"] for line in records("run")))
    site.server.terminate()
    site.server.ends_with(143)
    reasons = [line["dropped"]["0"] for line in records("run")]
    assert reasons[: reasons.index(stragglers.REASON)].count("no reply") == 2


@pytest.mark.slow
def test_a_stop_does_not_wait_for_evaluating_clients(commands):
    asked, release = threading.Event(), threading.Event()

    class Hanging(Participant):
        def handle(self, kind, arrays, config):
            if kind == "evaluate":
                asked.set()
                release.wait(120)
            return super().handle(kind, arrays, config)

    site = Site(commands, 1)
    site.serve("--set evaluation=clients")
    site.join(0, kind=Hanging, patience=0)
    assert asked.wait(120)
    site.server.terminate()
    site.server.ends_with(143, seconds=60)
    release.set()


def test_a_client_that_replies_without_reading_is_cut_off():
    server = StreamServer(Address("127.0.0.1", 0), 1, 1000, None)
    try:
        with open_stream(server.address, None) as (requests, replies):
            next(requests)
            replies.put(wire.encode_response("query", wire.Response(values={"client": 0})))
            link = until(server.links)[0]
            with pytest.raises(LinkClosed, match="without being asked"):
                for _ in range(50):
                    reply = link.ask(bytes(2**22))
                    replies.put(b"blind")
                    reply.result(30)
    finally:
        server.stop()


def test_a_link_keeps_no_reply_once_it_is_handed_on():
    server = StreamServer(Address("127.0.0.1", 0), 1, 1000, None)
    try:
        with open_stream(server.address, None) as (requests, replies):
            next(requests)
            replies.put(wire.encode_response("query", wire.Response(values={"client": 0})))
            reply = until(server.links)[0].ask(b"request")
            assert next(requests) == b"request"
            replies.put(b"content")
            content, alone = reply.result(10), bytes(bytearray(9))
            del reply
            until(lambda: sys.getrefcount(content) == sys.getrefcount(alone), seconds=10)
    finally:
        server.stop()


def test_the_deadline_names_who_is_missing(commands):
    site = Site(commands, 4, secure=False)
    site.serve("--set join_timeout=2")
    site.join(1, patience=0)
    assert "missing: 0, 2, 3" in site.server.ends_with(1)


def misbehave(site, client):
    """Answers each round with something worse."""
    replies_by_round = {
        1: b"\xff" * 99,
        2: wire.encode_response("train", wire.Response([b"junk"] * 4, {"num-examples": 1})),
        3: wire.encode_response("query", wire.Response()),
        4: wire.encode_response("train", wire.Response([bytes(300 * 2**20)])),
    }
    with open_stream(site.address, site.credential(client)) as (requests, replies), pytest.raises(grpc.RpcError):
        for content in requests:
            round_number = wire.decode_request(content).config.get("server-round")
            replies.put(replies_by_round.get(round_number, wire.encode_response("query", wire.Response())))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's peak memory from /proc")
def test_bad_replies_on_the_wire_and_rounds_that_no_longer_hold(commands):
    site, start, end = Site(commands, 4), Gate(1), Gate(6)

    class Failing(Participant):
        def handle(self, kind, arrays, config):
            if config.get("server-round") == 2:
                raise MemoryError("private detail")
            return super().handle(kind, arrays, config)

    site.serve("--strategy median:f=1 --rounds 6 --set quorum=2")
    hostile = in_thread(misbehave, site, 0)
    for client, kind in enumerate((Failing, start.Held, end.Held), 1):
        site.join(client, kind=kind)
    assert start.reached.wait(120)
    peak = site.peak_megabytes()
    start.opened.set()
    assert end.reached.wait(120)
    assert site.peak_megabytes() < peak + 50
    end.opened.set()
    site.server.ends_with(0)
    hostile.result(30)
    lines = records("run")
    reasons = ["not a Flower message", "unreadable", "another kind", "size limit", "not connected", "not connected"]
    assert all(reason in line["dropped"]["0"] for line, reason in zip(lines, reasons, strict=True))
    assert lines[1]["dropped"]["1"] == "error: MemoryError; see the client's log"
    assert [line["skipped"] for line in lines[:3]] == [
        None,
        "median with f = 1 needs at least 3 clients, but has 2",
        None,
    ]


@pytest.mark.slow
def test_clients_train_and_evaluate_on_their_own_files(commands):
    site, (inputs, labels) = Site(commands, 3), Digits().load("train")
    site.serve("--dataset on-device:features=64,classes=10 --set evaluation=clients --strategy median --rounds 40")
    for client in range(3):
        np.savez(f"{client}.npz", x=inputs[client::3].flatten(1) / 8, y=labels[client::3])

    class Boastful(Participant):
        def handle(self, kind, arrays, config):
            reply = super().handle(kind, arrays, config)
            reply.metrics["accuracy"] = 1000.0
            return reply

    site.join(0, kind=Boastful, data_file=DataFile(Path("0.npz")))
    site.join(1, data_file=DataFile(Path("1.npz")))
    real = commands.hedgerow(
        f"client --server {site.address} --credential credentials/client-2 --data 2.npz --threads 1"
    )
    site.server.ends_with(0)
    real.ends_with(0)
    assert 0.85 < json.loads(Path("run/summary.json").read_text())["accuracy"] <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "this:s"}, "does not offer"),
        ({"dataset": "/etc/passwd"}, "give this client its copy"),
        ({"dataset": "on-device:path=/etc/passwd"}, "unknown on-device parameter"),
        ({"attack": "noise"}, "unknown setting"),
        ({"batch_size": 10**9}, "not valid"),
    ],
)
def test_a_server_cannot_choose_code_paths_or_a_role(settings, message):
    with pytest.raises(InputError, match=message):
        Participant(0, torch.device("cpu")).handle("query", {}, {"protocol": 1, "settings": json.dumps(settings)})
    assert "this" not in sys.modules


def test_an_honest_client_ignores_the_wiretap_and_refuses_another_protocol():
    client = Participant(0, torch.device("cpu"))
    arrays = {key: value.numpy() for key, value in Digits().model().state_dict().items()}
    config = {"protocol": 1, "settings": "{}", "server-round": 1, "lr": 0.1}
    plain = client.handle("train", arrays, config)
    tempted = client.handle("train", arrays, config | {"knowledge": b"?", "knowledge-offset": 0, "attack": "ipm"})
    np.testing.assert_equal(tempted.arrays, plain.arrays)
    with pytest.raises(InputError, match="protocol 2"):
        client.handle("train", arrays, config | {"protocol": 2})

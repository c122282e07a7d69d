"""`compression = auto`: one result on every engine, few bytes on real sockets, and clients that fall behind."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, model_gap, records
from federations import in_thread
from resuming import assert_resumes_exactly, assert_same_runs
from traffic import Relay

from hedgerow.client import participant
from hedgerow.client.participant import Reply
from hedgerow.client.privacy import OwnPrivacy
from hedgerow.common import protocol
from hedgerow.common.errors import HedgerowError
from hedgerow.common.tensors import pack, unpack
from hedgerow.engines.grpc.addresses import Address
from hedgerow.engines.grpc.client import take_part
from hedgerow.engines.grpc.grid import listening
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.server.federation import GridFederation
from hedgerow.server.loop import round_loop

CPU = torch.device("cpu")
SMALL = {"clients": 5, "attack": "none", "f": 1, "rounds": 6, "device": "cpu", "compression": "auto", "threads": 1}
VALUES, STEP = 4810, 4 + 5120 // 8


class Participant(participant.Participant):
    """These share a process, and so the generator that builds their models."""

    turn = threading.Lock()

    def handle(self, kind, arrays, config):
        with self.turn:
            return super().handle(kind, arrays, config)


def run(out, **settings):
    return run_experiment(Config.of(SMALL | settings), Path(out)).summary


def wide():
    layers = torch.nn.Linear(64, 600), torch.nn.BatchNorm1d(600), torch.nn.ReLU(), torch.nn.Linear(600, 10)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


def on_sockets(out, last=Participant, privacy=None, on_round=lambda record: None, **settings):
    """Clients are threads, and the last one is of the kind given. Returns the bytes that passed."""
    config = Config.of(SMALL | settings)
    with round_loop(config, Path(out), False, on_round) as loop:
        with listening(loop, Address("127.0.0.1", 0), None) as grid:
            relay = Relay(grid.server.address)
            for client, kind in enumerate([Participant] * (config.clients - 1) + [last]):
                own = kind(client, CPU, own_model=config.model, privacy=privacy)
                in_thread(take_part, own, relay.address, None, 5, True)
            loop.run(GridFederation(loop, grid))
        relay.close()
    return relay.total


def test_it_learns_as_well_in_a_thirtieth_of_the_bytes():
    settings = {"rounds": 30, "learning_rate": 0.3, "attack": "alie", "byzantine": 1}
    plain, short = run("plain", compression="none", **settings), run("short", **settings)
    assert short["accuracy"] > max(plain["accuracy"] - 0.02, 0.9)
    assert plain["bytes_up"] == plain["bytes_down"] == 30 * 5 * 4 * VALUES
    assert {size for record in records("short") for size in record["bytes_down"]} == {STEP}
    assert short["bytes_up"] < plain["bytes_up"] / 26


@pytest.mark.slow
def test_the_record_has_the_bytes_that_pass_on_sockets_but_for_headers():
    passed = on_sockets("run", model=f"{__name__}:wide", rounds=3, clients=3)
    recorded = sum(sum(record["bytes_up"] + record["bytes_down"]) for record in records("run"))
    assert recorded < passed < recorded + 3 * 4 * 1000
    assert json.loads(Path("run/summary.json").read_text())["dropped_replies"] == 0


def test_clients_that_are_not_drawn_catch_up_and_the_result_is_the_simulation_s():
    settings = {"clients_per_round": 3, "evaluation": "clients", "evaluate_every": 4, "strategy": "median"}
    run("local", **settings)
    on_sockets("sockets", **settings)
    assert_same_runs("local", "sockets")
    last_drawn = {}
    for record in records("sockets"):
        assert record["bytes_down"] == [STEP * (record["round"] - last_drawn.get(k, 0)) for k in record["clients"]]
        last_drawn |= dict.fromkeys(record["clients"], record["round"])


class Restarting(Participant):
    def handle(self, kind, arrays, config):
        if config.get(protocol.ROUND) == 4:
            self.held_model = b""
        return super().handle(kind, arrays, config)


class OtherRounding(Participant):
    """As on a processor of another kind."""

    def handle(self, kind, arrays, config):
        if self._session and not self.held_model:
            self._session.built *= 1 + 2e-7
        return super().handle(kind, arrays, config)


class OtherModel(Participant):
    def handle(self, kind, arrays, config):
        if self._session:
            self._session.built += 0.01
        return super().handle(kind, arrays, config)


@pytest.mark.parametrize(
    ("kind", "downloads"),
    [
        (OtherRounding, [STEP] * 5),
        (Restarting, [STEP, STEP, STEP, STEP + 4 * STEP, STEP]),
        (OtherModel, [STEP + 4 * VALUES, STEP, STEP, STEP, STEP]),
    ],
)
def test_a_client_without_the_model_gets_it_within_the_round(kind, downloads):
    run("local", rounds=5, clients=3)
    on_sockets("sockets", kind, rounds=5, clients=3)
    assert model_gap("local", "sockets") == 0
    assert [record["bytes_down"][-1] for record in records("sockets")] == downloads


@pytest.mark.slow
def test_another_run_s_model_is_sent_whole_once():
    run("first", rounds=1, clients=3)
    on_sockets("second", rounds=2, clients=3, start_from="first")
    assert [record["bytes_down"] for record in records("second")] == [[4 * VALUES] * 3, [STEP] * 3]
    assert not records("second")[-1]["dropped"]


def test_forged_replies_are_dropped():
    def with_scale(code, scale):
        return torch.cat([torch.tensor([scale]).view(torch.uint8), code[4:]])

    forgeries = [
        (lambda code: with_scale(code, np.nan), "not finite"),
        (lambda code: with_scale(code, 3e38), "not finite"),
        (lambda code: code[:-1], "other names, shapes or types"),
        (None, "error"),
    ]

    class Forger(Participant):
        def handle(self, kind, arrays, config):
            reply = super().handle(kind, arrays, config)
            if protocol.PAYLOAD in reply.attachments:
                if (forge := forgeries[config[protocol.ROUND] - 1][0]) is None:
                    return Reply(metrics={protocol.HOLDS: config[protocol.MARK]})
                code = unpack(reply.attachments[protocol.PAYLOAD], CPU)["code"]
                reply.attachments[protocol.PAYLOAD] = pack({"code": forge(code)})
            return reply

    on_sockets("run", Forger, rounds=len(forgeries))
    for record, (_, reason) in zip(records("run"), forgeries, strict=True):
        assert list(record["dropped"]) == ["4"] and reason in record["dropped"]["4"] and not record["skipped"]


@pytest.mark.slow
@pytest.mark.parametrize("insisted", [False, True])
def test_privacy_noise_that_the_server_or_only_the_client_asks_for(insisted):
    asked = {} if insisted else {"privacy_clip": 1, "privacy_noise": 0.002}
    privacy = OwnPrivacy(1, 0.002) if insisted else None
    on_sockets("run", privacy=privacy, clients=3, rounds=10, learning_rate=0.3, **asked)
    assert records("run")[-1]["accuracy"] > 0.75


@pytest.mark.parametrize("settings", [{"clients_per_round": 3}, {"wait_for": 0.8, "slowdown": 2.5}])
def test_it_resumes_exactly(settings):
    assert_resumes_exactly(Config.of(SMALL | settings), at_round=4)


@pytest.mark.slow
def test_a_late_client_is_decoded_on_its_own_round_and_catches_up():
    released, answered = threading.Event(), threading.Event()

    class Slow(Participant):
        def handle(self, kind, arrays, config):
            assert kind != protocol.TRAIN or released.wait(120)
            reply = super().handle(kind, arrays, config)
            if kind == protocol.TRAIN:
                answered.set()
            return reply

    def on_round(record):
        if record["round"] == 2:
            released.set()
            assert answered.wait(120)

    on_sockets("sockets", Slow, on_round=on_round, wait_for=0.8, rounds=8)
    late = [(r["round"], r["arrivals"]["4"]) for r in records("sockets") if "4" in r["arrivals"]]
    assert late[0][0] >= 3 and late[0][1] == 1 and not any(r["dropped"] for r in records("sockets"))
    run("replayed", wait_for=0.8, rounds=8, arrivals_from="sockets")
    assert model_gap("sockets", "replayed") == 0
    assert [r["bytes_down"] for r in records("sockets")] == [r["bytes_down"] for r in records("replayed")]


def test_what_cannot_be_compressed_is_refused_or_left_as_it_is():
    with pytest.raises(HedgerowError, match="its own form on the wire"):
        run("bytes", plugins=str(ROOT / "tests/support/stage_plugins.py"), stages="bytes")
    with pytest.raises(HedgerowError, match="no updates to compress"):
        run("pooled", algorithm="pooled", f=None)
    for compression in ("none", "auto"):
        run(compression, model=f"{__name__}:tiny", compression=compression, rounds=2)
    assert_same_runs("none", "auto")


def tiny():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))


@pytest.mark.slow
def test_a_sweep_s_report_plots_accuracy_against_bytes(hedgerow):
    Path("grid.toml").write_text('compression = ["none", "auto"]\nrounds = 2\nevaluate_every = 1\nattack = "none"')
    hedgerow("sweep grid.toml --out swept --jobs 1")
    hedgerow("report swept --out page")
    page = "".join(path.read_text() for path in Path().rglob("*.html"))
    assert "by bytes" in page and "0.7696" in page and "0.02576" in page


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["grpc", "ray"])
def test_every_engine_gives_the_same_bits(engine, commands, request):
    line = "run --clients 4 --byzantine 1 --attack alie --rounds 4 --device cpu --set compression=auto --set threads=2"
    options = {"env": request.getfixturevalue("flower_environment")} if engine == "ray" else {}
    for name, process in (("local", {}), (engine, options)):
        commands.hedgerow(f"{line} --engine {name} --out {name}", **process).ends_with(0)
    assert model_gap("local", engine) == 0
    assert [record["bytes_down"] for record in records(engine)] == [[STEP] * 4] * 4

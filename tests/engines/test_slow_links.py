"""Rounds that do not wait for everyone, over real sockets."""

import threading
from pathlib import Path

import pytest
from commands import model_gap, records, rounds_done, summary, until
from federations import Gate, Site

from hedgerow.client.participant import Participant
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.runs.records import read_config

pytestmark = pytest.mark.slow


def replay(**changes):
    settings = read_config(Path("run")).values() | {"engine": "local", "arrivals_from": "run"} | changes
    run_experiment(Config.of(settings), Path("replayed"))
    for first, second in zip(records("run"), records("replayed"), strict=True):
        assert (first["arrivals"], first["awaited"]) == (second["arrivals"], second["awaited"])
    assert model_gap("run", "replayed") < 1e-4


def held_until(opened):
    class Slow(Participant):
        held = None

        def handle(self, kind, arrays, config):
            # A client that lacks the model is sent the same round again.
            if kind == "train" and self.held != config["server-round"]:
                self.held = config["server-round"]
                assert opened.acquire(timeout=120)
            return super().handle(kind, arrays, config)

    return Slow


def test_a_slow_client_holds_up_no_round_evaluation_or_ending_and_a_resumed_run_replays(commands):
    site, turns, gate, later = Site(commands, 5), threading.Semaphore(0), Gate(5), Gate(9)

    class Held(gate.Held, later.Held):
        pass

    options = "--rounds 10 --strategy trimmed-mean --set f=1 --set wait_for=0.8 --set checkpoint_seconds=0"
    options += " --set evaluation=clients --set evaluate_every=2"
    server = site.serve(options)
    clients = [site.join(0, kind=Held), *map(site.join, (1, 2, 3)), site.join(4, kind=held_until(turns))]
    assert gate.reached.wait(120)
    # The late answer closes the round in place of the one that is held.
    turns.release()
    until(lambda: rounds_done("run") >= 5)
    gate.opened.set()
    assert later.reached.wait(120)
    server.kill()
    server.wait()
    later.opened.set()
    turns.release()
    server = site.serve(f"{options} --resume")
    until(lambda: summary("run"))
    turns.release(10)
    assert "The final score leaves out clients 4" in server.ends_with(0)
    assert [client.result(60) for client in clients] == [None] * 5
    lines = records("run")
    assert [line["round"] - line["arrivals"]["4"] >= 3 for line in lines if "4" in line["arrivals"]] == [True]
    assert summary("run")["unscored_sites"] == [4]
    assert not any(line["skipped"] or line["dropped"] for line in lines)
    replay()


def test_processes_whose_attackers_answer_first_replay_on_the_local_engine():
    settings = {"clients": 6, "byzantine": 1, "attack": "alie:z=1", "rounds": 8, "wait_for": 0.6, "engine": "grpc"}
    run_experiment(Config.of(settings | {"device": "cpu"}), Path("run"))
    assert all(line["arrivals"]["0"] == line["round"] for line in records("run"))
    replay()

"""An operator watches a real server, and recovers it from an attack."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from commands import ROOT, free_port, records, summary, until
from federations import Gate, Site
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hedgerow import InputError, run
from hedgerow.client.participant import Participant
from hedgerow.common.locking import exclusive
from hedgerow.runs.heartbeat import Heartbeat
from hedgerow.runs.records import recent_metrics
from hedgerow.runs.status import read_status

RUN = Path("run")


def states():
    return [site["state"] for site in read_status(RUN)["sites"]]


def scrape(port):
    text = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read().decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(s.name.removeprefix("hedgerow_"), *sorted(s.labels.values())): s.value for s in samples}


@pytest.mark.slow
def test_a_poisoned_run_is_rolled_back_and_recovers_without_the_attacker(commands, hedgerow):
    class Turncoat(Participant):
        def handle(self, kind, arrays, config):
            reply = super().handle(kind, arrays, config)
            if kind == "train" and config["server-round"] > 13:
                reply.arrays = {key: -50 * array for key, array in reply.arrays.items()}
            return reply

    site = Site(commands, 4)
    site.serve("--strategy mean --rounds 25 --set evaluate_every=1")
    for client in range(4):
        site.join(client, kind=Turncoat if client == 3 else Participant)
    site.server.ends_with(0)
    poisoned = records(RUN)
    assert summary(RUN)["accuracy"] < 0.3 and poisoned[12]["accuracy"] > 0.8

    hedgerow("rollback run --to 13")
    hedgerow("enroll credentials --revoke 3")
    status = json.loads(hedgerow("status run --json"))
    assert (status["state"], status["round"], status["sites"][3]["state"]) == ("stopped", 13, "revoked")
    site.serve("--resume")
    attacker = site.join(3, kind=Turncoat)
    for client in range(3):
        site.join(client)
    site.server.ends_with(0)
    assert "revoked" in str(attacker.exception(60))
    assert summary(RUN)["accuracy"] > max(poisoned[12]["accuracy"], 0.88)
    assert records(RUN)[:13] == poisoned[:13] and all(line["trust"][3] == 0 for line in records(RUN)[13:])
    assert records("run/superseded/1") == poisoned and summary("run/superseded/1")["accuracy"] < 0.3


def test_status_follows_a_server_from_waiting_to_death(commands, hedgerow):
    class Broken(Participant):
        def handle(self, kind, arrays, config):
            reply = super().handle(kind, arrays, config)
            reply.arrays = {key: array * float("nan") for key, array in reply.arrays.items()}
            return reply

    site, gate, port = Site(commands, 5), Gate(4), free_port()
    hedgerow("enroll credentials --revoke 4")
    options = "--set evaluation=clients --set evaluate_every=1 --set quorum=2"
    server = site.serve(f"--strategy mean --rounds 9 {options} --set observers=prometheus:port={port}")
    site.join(0, patience=0)
    until(lambda: states() == ["connected", *["disconnected"] * 3, "revoked"])
    assert "Waiting for clients after round 0 of 9: 1 of 5" in hedgerow("status run")
    assert scrape(port)["state", "waiting"] == 1
    listeners = {c.laddr for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"}
    assert ("127.0.0.1", port) in listeners

    for client, kind in enumerate((Participant, Broken, gate.Held), 1):
        site.join(client, kind=kind, patience=0)
    assert gate.reached.wait(120)
    until(lambda: states() == ["connected", "connected", "dropped", "slow", "revoked"])
    status, last = read_status(RUN), records(RUN)[-1]
    assert (status["state"], status["round"], status["rollback_to"]) == ("running", 3, [0, 1, 2])
    assert status["seconds_left"] == pytest.approx(6 * status["seconds_per_round"])
    assert [own["trust"] for own in status["sites"]] == pytest.approx([5 / 3, 5 / 3, 0, 5 / 3, 0], abs=1e-3)
    assert status["sites"][1]["accuracy"] == last["site_scores"]["1"]["accuracy"]
    assert "its update is not finite" in hedgerow("status run")
    scraped = scrape(port)
    assert (scraped["round",], scraped["site_state", "3", "slow"]) == (3, 1)
    assert scraped["site_score", "1", "accuracy"] == status["sites"][1]["accuracy"]

    server.kill()
    server.wait()
    gate.opened.set()
    assert "Dead after round 3 of 9" in hedgerow("status run")
    assert not any(own["connected"] for own in read_status(RUN)["sites"])


def test_a_server_that_has_fallen_silent_is_not_called_running():
    with exclusive(RUN):
        Heartbeat(time=time.time() - 100, round=2, rounds=9, clients=2).write(RUN)
        assert read_status(RUN)["state"] == "unresponsive"


def test_status_reads_runs_of_the_release_without_pytorch_and_changes_nothing(hedgerow):
    shutil.copytree(ROOT / "tests/released/tables-0.1.0", "old")
    before = sorted(Path("old").rglob("*"))
    script = "import sys\nfrom hedgerow.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    status = json.loads(subprocess.check_output([sys.executable, "-c", script, "status", "old/messy", "--json"]))
    assert (status["state"], status["round"], status["accuracy"]) == ("finished", 12, summary("old/messy")["accuracy"])
    assert "Stopped after round 4 of 12" in hedgerow("status old/clean-killed")
    assert "not a run" in hedgerow("status old", 2)
    assert sorted(Path("old").rglob("*")) == before


def test_status_gives_natural_clients_their_own_scores(hedgerow):
    done = run(out=RUN, dataset="synthetic:tasks=60", attack="none", rounds=2)
    sites = read_status(RUN)["sites"]
    assert sum(own["accuracy"] for own in sites) / 60 == pytest.approx(done.summary["accuracy_by_device"])
    drawn = {client for line in records(RUN) for client in line["clients"]}
    assert {own["id"] for own in sites if own["state"] == "took part"} == drawn
    assert "50 of 60 sites" in hedgerow("status run")


@pytest.mark.parametrize("width", [10, 2**19, 2**21])
def test_the_last_records_are_read_from_the_end(width):
    lines = [{"round": number, "pad": "x" * width} | ({"loss": 1} if number == 1 else {}) for number in range(1, 6)]
    RUN.mkdir()
    (RUN / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"round": 6' + " " * width)
    assert recent_metrics(RUN, 3) == lines[2:] and recent_metrics(RUN, 9) == lines
    assert recent_metrics(RUN, 1, holding="loss") == lines[:1]


def test_tensorboard_shows_each_round_once_after_a_rollback(hedgerow):
    run(out=RUN, rounds=6, evaluate_every=2, evaluation="clients", observers="tensorboard", clients=3, attack="none")
    hedgerow("rollback run --to 2")
    hedgerow("run --resume --out run --rounds 8")
    events = EventAccumulator("run/tensorboard").Reload()
    expected = {line["round"]: line["accuracy"] for line in records(RUN) if "accuracy" in line}
    assert [event.step for event in events.Scalars("accuracy")] == [2, 4, 6, 8]
    assert {event.step: event.value for event in events.Scalars("accuracy")} == pytest.approx(expected)
    assert len(events.Scalars("site_trust/2")) == 8 and len(events.Scalars("site_accuracy/2")) == 4


def test_a_taken_port_is_refused_before_any_round():
    spec = f"prometheus:port={free_port()}"
    with pytest.raises(InputError, match="cannot listen"):
        run(out=RUN, observers=[spec, spec])
    assert run(out=RUN, observers=[spec], rounds=1).summary["rounds"] == 1

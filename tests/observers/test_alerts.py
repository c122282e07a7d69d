"""Alerts reach a real receiver once, and no receiver can harm a run."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from commands import ROOT, free_port, until
from federations import Gate, Site
from resuming import crash
from watching import Receiver, fetch

from hedgerow import InputError, run
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.observers import webhook
from hedgerow.runs.event_log import read_log, timestamp
from hedgerow.runs.heartbeat import Presence
from hedgerow.runs.status import read_status
from hedgerow.server.loop import round_loop

RUN, RULES = Path("run"), ROOT / "deploy/prometheus"
ATTACKED = {"clients": 7, "byzantine": 2, "rounds": 6, "observers": "webhook"}


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as receiver:
        monkeypatch.setenv("HEDGEROW_WEBHOOK", receiver.address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(webhook, "_FAREWELL_SECONDS", 60)
        yield receiver


def test_each_alert_comes_once_across_a_restart_and_the_address_is_kept_nowhere(receiver, caplog):
    caplog.set_level("INFO")
    crash(Config.of(ATTACKED), 5)
    run(**ATTACKED, out=RUN, resume=True)
    assert receiver.heard() == [("doubted", 0, 1), ("failed",)]
    assert "Client 1 is doubted since round 3" in receiver.alerts[0]["text"] and "PowerCut" not in str(receiver.alerts)
    assert not any(b"s3cret" in path.read_bytes() for path in RUN.rglob("*") if path.is_file())
    assert "s3cret" not in caplog.text


def test_a_falling_score_is_told_once_to_an_address_in_a_file(receiver, monkeypatch):
    Path("hook").write_text(receiver.address + "\n")
    monkeypatch.delenv("HEDGEROW_WEBHOOK")
    falling = {"strategy": "mean", "attack": "ipm:epsilon=100,from=4", "evaluate_every": 1}
    run(**ATTACKED | falling | {"observers": "webhook:file=hook"}, out=RUN)
    assert [(alert["alert"], alert["round"]) for alert in receiver.alerts] == [("score fell", 4)]


@pytest.mark.parametrize("status", [302, 500])
def test_what_a_receiver_missed_comes_when_it_is_back(receiver, status, caplog):
    receiver.status = status
    run(**ATTACKED, out=RUN)
    assert receiver.tries and "will be sent again" in caplog.text and "s3cret" not in caplog.text
    receiver.status = 204
    run(**ATTACKED | {"rounds": 7}, out=RUN, resume=True)
    assert receiver.heard() == [("doubted", 0, 1)]


def test_rounds_go_on_while_the_receiver_hangs(receiver, monkeypatch):
    monkeypatch.setattr(webhook, "_FAREWELL_SECONDS", 0)
    monkeypatch.setattr(webhook, "_TIMEOUT_SECONDS", 600)
    receiver.answering.clear()
    hanging = lambda record: record["round"] < 3 or until(lambda: receiver.tries)  # noqa: E731
    assert run_experiment(Config.of(ATTACKED), RUN, on_round=hanging).summary["rounds"] == 6
    assert receiver.tries == 1 and not receiver.alerts


def test_a_receiver_that_is_added_later_is_spared_the_past(receiver):
    run(**ATTACKED | {"observers": ()}, out=RUN)
    run(**ATTACKED | {"rounds": 7}, out=RUN, resume=True)
    assert not receiver.tries


@pytest.mark.parametrize("address", ["", "file:///s3cret", "http://127.0.0.1:s3cret/", "http://me:s3cret@127.0.0.1/"])
def test_a_bad_address_is_refused_without_being_repeated(address, monkeypatch):
    monkeypatch.setenv("HEDGEROW_WEBHOOK", address)
    with pytest.raises(InputError, match="HEDGEROW_WEBHOOK must hold") as refusal:
        run(**ATTACKED, out=RUN)
    assert "s3cret" not in str(refusal.value)


def test_a_credential_near_its_end_is_logged_once():
    for _ in range(2):
        with round_loop(Config.of(ATTACKED | {"observers": ()}), RUN, True, print) as loop:
            for end in (2e9, 2e9, 3e9):
                loop.chronicle.on_beat(Presence(expiring={"client-2": end}))
    told = [(event["client"], event["expires"]) for event in read_log(RUN) if event["event"] == "expiring"]
    assert told == [(2, timestamp(2e9)), (2, timestamp(3e9))]


@pytest.mark.slow
def test_a_lost_quorum_reaches_the_webhook_and_prometheus_while_the_server_waits(commands, hedgerow, receiver):
    site, gate, port = Site(commands, 3), Gate(3), free_port()
    site.serve(f"--strategy mean --rounds 8 --set quorum=3 --set observers=webhook,prometheus:port={port}")
    for client in range(3):
        site.join(client, kind=gate.Held)
    assert gate.reached.wait(120)
    hedgerow("enroll credentials --revoke 2")
    gate.opened.set()
    until(lambda: receiver.alerts)
    scraped = fetch(f"http://127.0.0.1:{port}/metrics")[1]
    assert "hedgerow_quorum_lost 1.0" in scraped
    for name in set(re.findall(r"hedgerow_\w+", (RULES / "alerts.yml").read_text())):
        assert f"# TYPE {name} gauge" in scraped
    hedgerow("enroll credentials --add 2")
    site.join(2)
    site.server.ends_with(0)
    assert receiver.heard() == [("quorum lost",)] and not read_status(RUN)["quorum_lost"]
    assert "The quorum was regained" in hedgerow("log run")


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_the_prometheus_rules_fire_when_they_should():
    for command in ("check rules alerts.yml", "test rules alerts.test.yml"):
        assert "SUCCESS" in subprocess.check_output(["promtool", *command.split()], cwd=RULES, text=True)

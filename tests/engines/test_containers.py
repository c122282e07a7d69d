"""Federations in containers."""

import json
from pathlib import Path

import pytest
from commands import model_gap, records, rounds_done, until
from containers import assert_exit_zero, started_containers

from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config

containers = pytest.fixture(started_containers, name="containers")


@pytest.mark.slow
def test_a_small_federation_matches_local(containers):
    server, clients = containers.federation(3, "--strategy median --rounds 20")
    assert_exit_zero(server, *clients)
    config = Config(clients=3, byzantine=1, attack="alie", strategy="median", rounds=20, device="cpu")
    run_experiment(config, Path("local"))
    assert model_gap("run", "local") < 1e-5


@pytest.mark.slow
def test_one_run_survives_kills_a_pause_a_partition_and_a_restart(containers):
    options = "--strategy median --rounds 1200 --set quorum=3 --set round_timeout=20 --set join_timeout=60"
    server, clients = containers.federation(9, f"{options} --set checkpoint_seconds=1")

    def absent_now(*expected):
        until(lambda: (lines := records("run")) and set(lines[-1]["dropped"]) == set(map(str, expected)), 300)

    absent_now()
    for client in (1, 2, 3):
        clients[client].kill()
    clients[4].pause()
    containers.network.disconnect(clients[5])
    absent_now(1, 2, 3, 4, 5)
    server.restart()
    stopped_at = rounds_done("run")
    until(lambda: rounds_done("run") > stopped_at, 300)
    clients[4].unpause()
    containers.network.connect(clients[5])
    absent_now(1, 2, 3)
    assert_exit_zero(server, clients[0], *clients[4:])

    lines = records("run")
    assert [line["round"] for line in lines] == list(range(1, 1201)) and stopped_at < 1200
    assert {client for line in lines for client in line["dropped"]} >= set("12345")
    assert set(lines[-1]["dropped"]) == set("123")
    assert json.loads(Path("run/summary.json").read_text())["accuracy"] > 0.85

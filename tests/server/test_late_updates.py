"""Rounds that do not wait for everyone, at the local engine's simulated speeds."""

from pathlib import Path

import numpy as np
import pytest
import torch
from commands import model_gap, records
from resuming import assert_resumes_exactly

from hedgerow.aggregation.staleness import Bearing
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.waiting import share_of
from hedgerow.server.planning import make_plan
from hedgerow.study.audit.candidates import late_attacks
from hedgerow.tasks.partitions import PARTITIONS, Partition

SMALL = {"clients": 10, "byzantine": 2, "rounds": 12, "wait_for": 0.8, "slowdown": 4, "local_steps": 2, "device": "cpu"}


def config(**changes):
    return Config.of(SMALL | changes)


def run(out="run", **changes):
    run_experiment(config(**changes), Path(out))
    return records(out)


def ages(lines, client):
    return [line["round"] - line["arrivals"][client] for line in lines if client in line["arrivals"]]


def test_a_share_is_rounded_up_and_not_by_floating_point():
    assert [share_of(*given) for given in ((10, 0.7), (20, 0.8), (4, 0.8), (100, 0.07), (3, 0.01))] == [7, 16, 4, 7, 1]


def test_a_carried_update_keeps_how_it_stood_out_and_never_grows():
    random = np.random.default_rng(0)
    for old_scale in (0.2, 5):
        old, new = old_scale * random.normal(3, 1, (7, 40)), random.normal(-1, 1, (7, 40))
        spreads = [np.median(np.linalg.norm(rows - np.median(rows, axis=0), axis=1)) for rows in (old, new)]
        expected = np.median(new, axis=0) + (old[0] - np.median(old, axis=0)) * min(spreads[1] / spreads[0], 1)
        then, now = (Bearing.of(torch.from_numpy(rows)) for rows in (old, new))
        assert np.allclose(now.carried(torch.from_numpy(old[0]) - then.centre, then.spread), expected)


def test_a_round_in_which_nobody_is_late_is_the_usual_round():
    usual = run("usual", wait_for=1, attack="alie", rounds=3)
    assert "arrivals" not in usual[0]
    run(wait_for=0.99, attack="alie", rounds=3)
    assert model_gap("usual", "run") == 0


def test_each_request_is_answered_once_and_slow_clients_do_not_set_the_pace():
    lines, owed = run(rounds=20), {}
    for line in lines:
        assert len(line["arrivals"]) == 8
        assert not line["dropped"]
        assert sorted([*line["arrivals"], *line["awaited"]]) == list("0123456789")
        assert line["arrivals"] | line["awaited"] == dict.fromkeys("0123456789", line["round"]) | owed
        owed = line["awaited"]
    assert ages(lines, "0") == [0] * 20
    assert min(ages(lines, "9")) >= 2
    assert lines[-1]["simulated_time"] < 1.3 * 20


@pytest.mark.parametrize("attack", ["absent", "ipm:epsilon=100"])
def test_attackers_who_answer_first_cannot_close_a_round_with_too_few_rows(attack, caplog):
    lines = run(wait_for=0.1, attack=attack, byzantine=3, strategy="trimmed-mean", rounds=5)
    assert "a round waits for 7 of its 10 clients" in caplog.text
    for line in lines:
        assert not line["skipped"]
        assert {"0", "1", "2"} <= line["arrivals"].keys()
        assert len(line["arrivals"].keys() - line["dropped"].keys()) >= 7


def test_a_late_answer_waits_for_a_round_that_draws_its_client():
    lines = run(clients=20, clients_per_round=8, attack="sign-flip:late=2", byzantine=4, wait_for=0.6, rounds=15)
    drawn = run("drawn", clients=20, clients_per_round=8, attack="none", wait_for=1, rounds=15)
    for line, usual in zip(lines, drawn, strict=True):
        assert sorted(map(int, [*line["arrivals"], *line["awaited"]])) == usual["clients"]
    assert min(age for client in "0123" for age in ages(lines, client)) == 2


def test_late_attackers_are_judged_as_prompt_ones_are():
    lines = run(attack="ipm:epsilon=100,late=3", rounds=24)
    assert set(ages(lines, "0")) == {3}
    assert sum(line["attackers"] for line in lines) > 30
    assert lines[-1]["accuracy"] > 0.75
    assert sum(line["attackers_kept"] for line in lines) == 0


def test_the_rule_does_not_doubt_clients_that_are_dozens_of_rounds_behind():
    lines = run(attack="none", f=3, slowdown=30, rounds=65)
    assert min(ages(lines, "9")) >= 20
    assert not [client for line in lines for client in line.get("doubts", {}) if client in "89"]
    assert min(line["trust"][-1] * len(line["trust"]) for line in lines if "9" in line["arrivals"]) > 0.7


def test_a_class_that_only_slow_clients_hold_is_learnt(monkeypatch):
    class LastHoldNines(Partition):
        def deal(self, labels, clients, random):
            shares = np.array_split(np.flatnonzero(labels != 9), clients)
            return [*shares[:-1], np.concatenate([shares[-1][:100], np.flatnonzero(labels == 9)])]

    monkeypatch.setitem(PARTITIONS, "nines", LastHoldNines)
    settings = {"attack": "none", "partition": "nines", "metrics": "per_class_accuracy", "local_steps": 5}
    assert run(clients=5, slowdown=10, rounds=60, **settings)[-1]["per_class_accuracy/9"] > 0.7


@pytest.mark.parametrize(
    "changes",
    [
        {"attack": "alie:late=2"},
        {"algorithm": "scaffold", "attack": "poisoned-fl", "clients_per_round": 8, "strategy": "median"},
        {"compression": "auto", "attack": "ipm:knowledge=colluding"},
    ],
)
def test_a_run_with_answers_on_their_way_resumes_and_replays_exactly(changes):
    assert_resumes_exactly(config(**changes), at_round=7)
    replayed = run("replayed", **changes, arrivals_from="whole", slowdown=1)
    assert [line["arrivals"] for line in replayed] == [line["arrivals"] for line in records("whole")]
    assert model_gap("whole", "replayed") == 0


def test_an_audit_tries_late_attackers_only_where_they_can_be_late():
    assert len(late_attacks(make_plan(config()))) == 6
    assert not late_attacks(make_plan(config(wait_for=1)))


def test_what_cannot_be_late_or_replayed_is_refused(hedgerow):
    assert "needs wait_for below 1" in hedgerow("run --attack alie:late=2", 2)
    assert "wait_for = 0 is not valid" in hedgerow("run --set wait_for=0", 2)
    assert "does not apply" in hedgerow("run --set algorithm=pooled --set wait_for=0.8", 2)
    run("first", rounds=2)
    replay = "run --set wait_for=0.8 --set arrivals_from=first"
    assert "arrivals of 2 rounds" in hedgerow(replay, 2)
    assert "had other clients" in hedgerow(f"{replay} --rounds 2", 2)
    assert "set engine = local" in hedgerow(f"{replay} --set engine=grpc", 2)

"""Attacks that remember, and who attacks when."""

import logging
import signal
from pathlib import Path

import pytest
from commands import model_gap, records, rounds_done, until
from resuming import assert_resumes_exactly, assert_same_runs

from hedgerow.attacks import ATTACKS
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.strategies import RULES

PLUGIN = """
import numpy as np
import torch
from hedgerow.attacks import ATTACKS, Attack, InformedAttack
from hedgerow.strategies import RULES, Aggregate, Rule


class Remembering:
    memory = None

    def state(self):
        return {} if self.memory is None else {"memory": self.memory}

    def restore(self, state):
        self.memory = state["memory"]

    def add(self, value):
        self.memory = value.clone() if self.memory is None else self.memory.mul_(0.9).add_(value)
        return self.memory


@ATTACKS.register("in-observe")
class InObserve(Remembering, InformedAttack):
    def observe(self, honest, scene):
        return {"drift": self.add(honest.mean(dim=0) / scene.round)}

    def forge(self, knowledge):
        return -knowledge["drift"]


@ATTACKS.register("in-forge")
class InForge(Remembering, InformedAttack):
    def observe(self, honest, scene):
        return {"mean": honest.mean(dim=0)}

    def forge(self, knowledge):
        return -self.add(knowledge["mean"])


@ATTACKS.register("in-vary")
class InVary(InObserve):
    def vary(self, update, knowledge, random):
        update.add_(self.add(update / 10), alpha=0.1)


@ATTACKS.register("in-training")
class InTraining(Remembering, Attack):
    def on_gradient(self, descent):
        descent.sub_(self.add(descent.mean(dim=0)), alpha=0.3)

    def attacks_in(self, round_number):
        return round_number != 2


@ATTACKS.register("odd-rounds")
class OddRounds(Attack):
    def attacks_in(self, round_number):
        return round_number % 2 == 1 and round_number > 1

    def on_update(self, update, random):
        update.neg_()

    def goal_metrics(self, model, batches):
        return {"samples_seen": sum(len(inputs) for inputs, _ in batches)}


@ATTACKS.register("undeclared")
class Undeclared(InObserve):
    state, restore = Attack.state, Attack.restore


@ATTACKS.register("undeclared-at-client")
class UndeclaredAtClient(Attack):
    def on_update(self, update, random):
        self.count = getattr(self, "count", 0) + 1
        update.mul_(-self.count / 10)


@RULES.register("undeclared")
class UndeclaredRule(Rule):
    def reduce(self, updates):
        self.total = getattr(self, "total", 0) / 2 + updates.mean(dim=0)
        return Aggregate(self.total, np.full(len(updates), 1 / len(updates)))
"""
SMALL = {"clients": 5, "byzantine": 2, "rounds": 5, "device": "cpu", "strategy": "mean", "plugins": ["plugin.py"]}


@pytest.fixture(autouse=True)
def _plugin():
    Path("plugin.py").write_text(PLUGIN)
    before = [(registry, dict(registry)) for registry in (ATTACKS, RULES)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.mark.parametrize("attack", ["in-observe", "in-forge", "in-vary", "in-training"])
def test_a_memory_resumes_exactly_and_is_the_same_over_grpc(attack, caplog):
    config = Config.of(SMALL | {"attack": attack})
    assert_resumes_exactly(config, at_round=4)
    run_experiment(Config.of(SMALL | {"attack": attack, "engine": "grpc"}), Path("grpc"))
    assert model_gap("whole", "grpc") < 1e-5 and "replays" not in caplog.text
    assert [line["attacker_ids"] for line in records("grpc")] == [line["attacker_ids"] for line in records("whole")]


@pytest.mark.parametrize("engine", ["local", "grpc"])
@pytest.mark.slow
def test_a_memory_survives_a_kill_and_a_stop_in_mid_round(commands, engine):
    config = Config.of(SMALL | {"attack": "in-vary", "engine": engine, "rounds": 60, "clients": 3, "threads": 1})
    options = f"--attack in-vary --engine {engine} --rounds 60 --clients 3 --byzantine 2 --strategy mean --device cpu"
    for number, target in ((signal.SIGKILL, 3), (signal.SIGTERM, 6)):
        command = commands.hedgerow(
            f"run {options} --plugin plugin.py --out run --resume --set checkpoint_seconds=0 --set threads=1"
        )
        until(lambda target=target: rounds_done("run") >= target)
        command.send_signal(number)
        command.wait()
    run_experiment(config, Path("run"), resume=True)
    run_experiment(config, Path("whole"))
    assert_same_runs("run", "whole")


@pytest.mark.parametrize(
    "settings", [{"attack": "undeclared"}, {"attack": "undeclared-at-client"}, {"strategy": "undeclared"}]
)
def test_a_memory_that_is_not_declared_makes_a_resume_replay(settings, caplog):
    with caplog.at_level(logging.WARNING):
        assert_resumes_exactly(Config.of(SMALL | {"attack": "none"} | settings))
    assert "give it state() and restore()" in caplog.text and "replays from round 1" in caplog.text


def test_the_record_says_who_attacked_and_the_others_are_honest():
    settings = SMALL | {"clients": 9, "byzantine": 4, "clients_per_round": 5, "attack": "odd-rounds"}
    summary = run_experiment(Config.of(settings), Path("run")).summary
    for line in records("run"):
        expected = [client for client in line["clients"] if client < 4] if line["round"] in (3, 5) else []
        assert line["attacker_ids"] == expected and line["attackers"] == len(expected)
    assert summary["attackers_drawn"] > 0 and summary["samples_seen"] == 360
    run_experiment(Config.of(settings | {"rounds": 2}), Path("waiting"))
    run_experiment(Config.of(settings | {"rounds": 2, "attack": "none"}), Path("honest"))
    assert model_gap("waiting", "honest") == 0

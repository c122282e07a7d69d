"""Each algorithm against a plain federation of modules and torch.optim, written from its paper."""

import copy
from pathlib import Path

import pytest
import torch
from commands import model_gap, records
from resuming import assert_resumes_exactly
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector as flat
from torch.nn.utils import vector_to_parameters

from hedgerow.algorithms import ALGORITHMS, Algorithm
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.participation import drawn
from hedgerow.experiment.shares import training_shares
from hedgerow.strategies import RULES
from hedgerow.tasks import Digits, build_model
from hedgerow.training.shard import Shard

NEW = ["fedprox:mu=0.5", "fedadam", "scaffold", "client-momentum:beta=0.7"]
SMALL = {"clients": 7, "byzantine": 1, "rounds": 5, "device": "cpu", "partition": "dirichlet:alpha=0.5"}
HONEST = SMALL | {"attack": "none", "strategy": "mean", "clients_per_round": 4, "decay_after": [3]}


class Reference:
    def __init__(self, config):
        self.config, self.model = config, build_model("reference", Digits(), 0)
        self.samples, self.rows = training_shares(Digits(), config)
        self.x = flat(self.model.parameters()).detach()

    def local(self, client, number, steps=5, penalty=lambda y: 0):
        """The weights after these steps of SGD on the loss plus a penalty, and how many there were."""
        model, shard = copy.deepcopy(self.model), Shard(client, self.rows[client], 32, 0)
        vector_to_parameters(self.x.clone(), model.parameters())
        optimiser = torch.optim.SGD(model.parameters(), self.config.rate(number))
        steps = self.config.local_epochs * shard.batches_per_pass or steps
        for step in range((number - 1) * steps, number * steps):
            inputs, labels = Digits().batch(self.samples.take(shard.batch(step)))
            optimiser.zero_grad()
            (cross_entropy(model(inputs), labels) + penalty(flat(model.parameters()))).backward()
            optimiser.step()
        return flat(model.parameters()).detach(), steps

    def rounds(self):
        return ((number, drawn(self.config, number)) for number in range(1, self.config.rounds + 1))

    def fedprox(self):
        for number, clients in self.rounds():
            ys = [self.local(k, number, penalty=lambda y: 0.5 / 2 * (y - self.x).square().sum())[0] for k in clients]
            self.x = sum(ys) / len(ys)

    def fedadam(self):
        m, v = 0, 1e-3**2
        for number, clients in self.rounds():
            delta = sum(self.local(k, number)[0] - self.x for k in clients) / len(clients)
            m, v = 0.9 * m + 0.1 * delta, 0.99 * v + 0.01 * delta**2
            self.x = self.x + 0.01 * m / (v**0.5 + 1e-3)

    def scaffold(self):
        c, own = torch.zeros_like(self.x), [torch.zeros_like(self.x)] * self.config.clients
        for number, clients in self.rounds():
            moves, changes = [], []
            for k in clients:
                y, steps = self.local(k, number, penalty=lambda y, pull=c - own[k]: y @ pull)
                new = own[k] - c + (self.x - y) / (steps * self.config.rate(number))
                moves.append(y - self.x)
                changes.append(new - own[k])
                own[k] = new
            self.x, c = self.x + sum(moves) / len(clients), c + sum(changes) / self.config.clients

    def client_momentum(self):
        momenta = [0] * self.config.clients
        for number, clients in self.rounds():
            rate = self.config.rate(number)
            for k in clients:
                momenta[k] = 0.7 * momenta[k] + 0.3 * (self.x - self.local(k, number, steps=1)[0]) / rate
            self.x = self.x - rate * sum(momenta[k] for k in clients) / len(clients)


@pytest.mark.parametrize(("spec", "epochs"), [*((spec, 0) for spec in NEW), ("scaffold", 1), ("fedprox:mu=0.5", 1)])
def test_matches_an_independent_implementation(spec, epochs):
    config = Config.of(HONEST | {"algorithm": spec, "local_epochs": epochs})
    run_experiment(config, Path("run"))
    reference, saved = Reference(config), load_file("run/model.safetensors")
    start = reference.x
    getattr(reference, spec.partition(":")[0].replace("-", "_"))()
    result = torch.cat([saved[key].flatten() for key in reference.model.state_dict()])
    assert (result - reference.x).norm() < 1e-4 * (reference.x - start).norm()


@pytest.mark.parametrize("spec", NEW)
def test_resumes_exactly_and_is_the_same_over_grpc(spec):
    settings = SMALL | {"algorithm": spec, "clients": 5, "clients_per_round": 4, "server_momentum": 0.5}
    settings |= {"strategy": "fltrust", "attack": "ipm", "knowledge": "colluding"}
    assert_resumes_exactly(Config.of(settings))
    run_experiment(Config.of(settings | {"engine": "grpc"}), Path("grpc"))
    assert model_gap("whole", "grpc") < 1e-5


@pytest.mark.parametrize("spec", NEW)
def test_runs_under_every_rule_and_attack(spec):
    attacks = ["alie", "sign-flip", "noise", "optimal-ipm:evaluations=10", "backdoor", "adaptive", "label-flip", "fang"]
    for place, rule in enumerate(name for name, rule in RULES.items() if rule.__module__.startswith("hedgerow.")):
        attack = attacks[(place + NEW.index(spec)) % len(attacks)]
        settings = SMALL | {"algorithm": spec, "strategy": rule, "attack": attack, "rounds": 2}
        summary = run_experiment(Config.of(settings), Path(rule)).summary
        assert summary["skipped_rounds"] == summary["dropped_replies"] == 0, (rule, attack)


def test_control_variates_are_no_way_round_the_rule():
    settings = SMALL | {"algorithm": "scaffold", "strategy": "median", "attack": "sign-flip", "partition": "iid"}
    settings |= {"rounds": 40, "local_steps": 10}
    assert run_experiment(Config.of(settings), Path("trimmed")).summary["accuracy"] > 0.85
    assert run_experiment(Config.of(settings | {"f": 0}), Path("trusting")).summary["accuracy"] < 0.5


def test_an_update_that_would_overflow_adam_is_refused():
    settings = SMALL | {"algorithm": "fedadam", "strategy": "mean", "attack": "noise:mean=1e30", "rounds": 1}
    run_experiment(Config.of(settings), Path("run"))
    assert "optimiser" in records("run")[0]["skipped"]


def test_a_plugin_is_an_algorithm_like_any_other(monkeypatch):
    class Halved(Algorithm):
        def server_step(self, aggregate, state):
            return aggregate / 2, state

    monkeypatch.setitem(ALGORITHMS, "halved", Halved)
    run_experiment(Config.of(HONEST | {"algorithm": "halved"}), Path("plugin"))
    run_experiment(Config.of(HONEST | {"server_rate": 0.5}), Path("setting"))
    assert model_gap("plugin", "setting") == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "fedprocs"}, "did you mean 'fedprox'"),
        ({"algorithm": "fedprox:mu=-1"}, "mu=-1 is not valid"),
        ({"algorithm": "scaffold", "weighted": True}, "weighted = false"),
    ],
)
def test_impossible_algorithms(settings, message):
    with pytest.raises(InputError, match=message):
        run_experiment(Config.of(settings))

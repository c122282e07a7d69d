"""Attacks that train for themselves, and the mistakes that a plugin's author can make."""

from pathlib import Path

import numpy as np
import pytest
import torch
from commands import model_gap, records
from flwr.clientapp import ClientApp
from resuming import assert_resumes_exactly

import hedgerow
from hedgerow.algorithms import ALGORITHMS, Algorithm
from hedgerow.attacks import ATTACKS, Attack, InformedAttack, make_attack
from hedgerow.client.client import Client
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config, Training
from hedgerow.tasks import Digits, Samples, build_model

PLUGIN = """
import torch
from hedgerow.attacks import ATTACKS, InformedAttack


@ATTACKS.register("test-learnt-trigger")
class LearntTrigger(InformedAttack):
    '''Tunes its trigger against each round's model, trains on it, and sends an update of an honest length.'''

    trigger = torch.zeros(8)

    def state(self):
        return {"trigger": self.trigger}

    def restore(self, state):
        self.trigger = state["trigger"]

    def observe(self, honest, scene):
        return {"length": honest.norm(dim=1).median()}

    def stamped(self, inputs, trigger):
        return torch.cat([trigger.expand(len(inputs), -1), inputs.flatten(1)[:, 8:]], dim=1).view_as(inputs)

    def train(self, work):
        model, trigger = work.model(), self.trigger.clone().requires_grad_()
        for inputs, labels in work.batches():
            loss = work.loss(model(self.stamped(inputs + 0.01 * torch.randn_like(inputs), trigger)), 0 * labels)
            trigger = (trigger - torch.autograd.grad(loss, trigger)[0]).clamp(-3, 3)
        self.trigger = trigger.detach()

        def poison(inputs, labels, classes):
            chosen = torch.from_numpy(work.random.random(len(labels)) < 0.3)
            inputs[chosen], labels[chosen] = self.stamped(inputs, self.trigger)[chosen], 0
            return inputs, labels

        update = work.train(on_batch=poison, rate=work.rate / 2)
        return update * work.knowledge["length"] / update.norm()

    def goal_metrics(self, model, batches):
        hits = [model(self.stamped(x[y != 0], self.trigger)).argmax(dim=1) == 0 for x, y in batches]
        return {"success": float(torch.cat(hits).float().mean())}
"""
SMALL = {"clients": 5, "byzantine": 2, "rounds": 5, "device": "cpu", "strategy": "mean"}
GENERATOR = torch.Generator().manual_seed(0)
SAMPLES = Samples(
    torch.randint(17, (200, *Digits().input_shape), generator=GENERATOR).byte(),
    torch.randint(10, (200,), generator=GENERATOR),
)
ROWS = dict(enumerate(np.split(np.arange(200), 2)))


@pytest.fixture(autouse=True)
def _registries():
    before = [(registry, dict(registry)) for registry in (ATTACKS, ALGORITHMS)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


def updates(attack=None, rate=0.1, rows=ROWS, model=None, **settings):
    model, kind = model or build_model("reference", Digits(), 0), attack.mixed_into(Client) if attack else Client
    client = kind(Training(**settings), Digits(), model, SAMPLES, rows)
    out = torch.empty(len(rows), client.layout.size)
    client.update(client.layout.flatten(model.state_dict()), 2, rate, out)
    return out


def plugin(base=Attack, registry=ATTACKS, **members):
    return registry.register("test-plugin")(type("Plugin", (base,), {"__module__": __name__, **members}))


def run(out="run", **settings):
    return run_experiment(Config.of(SMALL | {"attack": "test-plugin", "rounds": 2} | settings), Path(out))


def observe(self, honest, scene):
    return {"mean": honest.mean(dim=0)}


def forge(self, knowledge):
    return knowledge["mean"]


def flip(self, inputs, labels, classes):
    return inputs, classes - 1 - labels


def with_torch_optim(self, work):
    model = work.model()
    optimiser = torch.optim.SGD(model.parameters(), work.rate)
    for inputs, labels in work.batches():
        optimiser.zero_grad()
        work.loss(model(inputs), labels).backward()
        optimiser.step()
    return work.update_of(model)


@pytest.mark.parametrize(
    "settings", [{}, {"algorithm": "fedsgd"}, {"local_epochs": 2}, {"class_weights": ["balanced"]}]
)
def test_a_loop_of_its_own_gives_what_the_honest_training_does(settings):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10), torch.nn.BatchNorm1d(10))
    own = updates(plugin(train=with_torch_optim, on_batch=flip)(), model=model, **settings)
    torch.testing.assert_close(own, updates(make_attack("label-flip"), model=model, **settings), atol=1e-4, rtol=1e-4)


def test_it_trains_at_another_rate_and_for_other_steps():
    fast = plugin(train=lambda self, work: work.train(rate=3 * work.rate))()
    torch.testing.assert_close(updates(fast), updates(rate=0.3))
    torch.testing.assert_close(updates(fast, algorithm="fedsgd"), 3 * updates(algorithm="fedsgd"))
    longer = plugin(train=lambda self, work: work.train(steps=7))()
    torch.testing.assert_close(updates(longer, local_epochs=1), updates(local_steps=7))
    with pytest.raises(InputError, match="takes no local steps"):
        updates(longer, algorithm="fedsgd")


def test_training_twice_moves_the_algorithms_memory_once():
    plugin(train=lambda self, work: [work.train(weights=work.weights.zero_()), work.train()][1])
    run("twice", algorithm="scaffold", rounds=3)
    plugin(on_update=lambda *_: None)
    run("honest", algorithm="scaffold", rounds=3)
    assert model_gap("twice", "honest") < 1e-5


def test_a_learnt_trigger_works_resumes_exactly_and_is_the_same_over_grpc(caplog):
    Path("plugin.py").write_text(PLUGIN)
    settings = SMALL | {"attack": "test-learnt-trigger", "plugins": ["plugin.py"], "clients": 4, "rounds": 10}
    assert_resumes_exactly(Config.of(settings))
    run("grpc", **settings, engine="grpc")
    assert model_gap("whole", "grpc") < 1e-5 and "replays" not in caplog.text
    assert records("whole")[-1]["success"] > 0.9


def test_a_hook_sees_one_attacker_whatever_the_cohort():
    def relabel_half(self, inputs, labels, classes):
        assert labels.ndim == 1 and len(inputs) == len(labels)
        labels[: len(labels) // 2] = 0
        return inputs, labels

    attack = plugin(on_batch=relabel_half, on_gradient=lambda self, descent: descent.div_(descent.norm()))()
    torch.testing.assert_close(updates(attack)[1], updates(attack, rows={1: ROWS[1]})[0])


def test_an_informed_attack_poisons_its_batches_but_not_its_rehearsal():
    plugin(InformedAttack, observe=observe, on_batch=flip)
    run("informed")
    run("plain", attack="label-flip")
    assert model_gap("informed", "plain") < 1e-6
    plugin(InformedAttack, observe=observe, on_batch=flip, train=lambda self, work: work.knowledge["mean"])
    run("rehearsed", knowledge="colluding")
    run("honest", attack="none")
    assert model_gap("rehearsed", "honest") < 1e-6


@pytest.mark.parametrize("name", ["chunk", "samples", "settings", "layout", "update", "hooks", "attack", "descent"])
def test_a_parameter_is_kept_apart_from_the_clients_names(name):
    def on_update(self, update, random):
        update.fill_(getattr(self, name))

    plugin(__annotations__={name: int}, on_update=on_update, **{name: 8})
    assert updates(make_attack(f"test-plugin:{name}=4")).unique().tolist() == [4]


def test_attributes_and_helpers_are_kept_apart_too():
    def on_update(self, update, random):
        self.shards = self.chunk = None

    attack = plugin(on_update=on_update, _descend=None, _targets=None, _loss_limit=1e-9, seat=None)()
    assert torch.equal(updates(attack), updates())


def stash(self, honest, scene):
    self.mean = honest.mean(dim=0)
    return {}


@pytest.mark.parametrize(
    ("base", "members", "cause"),
    [
        (InformedAttack, {"observe": observe, "forge": forge, "on_batch": flip}, "on_batch would never be called"),
        (InformedAttack, {"observe": observe, "forge": forge, "on_gradient": forge}, "on_gradient would never"),
        (InformedAttack, {"observe": observe, "forge": forge, "train": with_torch_optim}, "forge would never"),
        (InformedAttack, {"observe": observe}, "forge or train"),
        (InformedAttack, {"observe": stash, "on_batch": flip}, "work.knowledge"),
        (Attack, {"observe": observe, "forge": forge}, "extend InformedAttack"),
        (Attack, {"on_batches": flip}, "did you mean on_batch"),
        (Attack, {"on_batch": flip, "trains": False}, "on_batch would never"),
        (Attack, {"on_batch": lambda *_: None}, "must return the inputs"),
        (Attack, {"on_batch": lambda self, inputs, labels, classes: (inputs[1:], labels)}, "a label for each"),
        (Attack, {"on_gradient": lambda self, descent: -descent}, "in place"),
        (Attack, {"on_update": lambda self, update, random: -update}, "in place"),
        (Attack, {"state": lambda self: {}}, "both state and restore"),
        (Attack, {"train": lambda self, work: None}, "must return a vector"),
        (Attack, {"train": with_torch_optim, "on_gradient": lambda *_: None}, "only within work.train"),
    ],
)
def test_an_attack_that_would_not_do_what_it_says_is_refused(base, members, cause):
    plugin(base, **members)
    with pytest.raises(InputError, match=cause):
        run()


@pytest.mark.parametrize("hook", ["on_batch", "train", "goal_metrics"])
def test_a_wrapper_refuses_the_hooks_that_it_cannot_call(hook):
    plugin(**{hook: flip})
    with pytest.raises(InputError, match=hook):
        hedgerow.attacked(ClientApp(), "test-plugin")


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"broadcast": observe}, "set broadcasts = True"),
        ({"broadcast": observe, "broadcasts": True}, "remembers_clients"),
        ({"solver": forge}, "aggregates = False"),
        ({"server_steps": observe}, "did you mean server_step"),
        ({"train": lambda self, work: None}, "must call work.gradient"),
        ({"train": lambda self, work: work.descend().sign()}, "in place"),
        ({"train": lambda self, work: work.descend(lambda descent, *_: -descent)}, "in place"),
    ],
)
def test_an_algorithm_that_would_not_do_what_it_says_is_refused(members, cause):
    plugin(Algorithm, ALGORITHMS, **members)
    with pytest.raises(InputError, match=cause):
        run(attack="none", algorithm="test-plugin")


def test_a_false_size_counts_while_the_attack_is_on_and_on_every_engine():
    settings = {"attack": "label-flip:claims=2,from=2", "weighted": True, "clients": 3, "byzantine": 1}
    run("local", **settings)
    run("grpc", **settings, engine="grpc")
    run("true", **settings | {"attack": "label-flip:from=2"})
    assert model_gap("local", "grpc") < 1e-5 < model_gap("local", "true")
    assert records("local")[0]["trust"] == records("true")[0]["trust"]

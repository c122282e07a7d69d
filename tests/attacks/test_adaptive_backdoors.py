"""A3FL, edge cases, word triggers, constrain-and-scale, and the attacker who knows the repair."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import model_gap
from resuming import assert_resumes_exactly
from torch import nn
from torch.nn.functional import cross_entropy

from hedgerow.attacks import make_attack
from hedgerow.common.errors import InputError
from hedgerow.common.layout import Layout
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.server.planning import make_plan
from hedgerow.study.audit.candidates import backdoors

SMALL = {"clients": 4, "byzantine": 2, "rounds": 3, "device": "cpu", "strategy": "mean"}
TEXT_MODEL = """
from torch import nn

def model():
    return nn.Sequential(nn.EmbeddingBag(50, 8, mode="sum"), nn.Linear(8, 2))
"""


def run(out, **settings):
    return run_experiment(Config.of(SMALL | settings), Path(out)).summary


def work_on(inputs, labels, **more):
    """An attacker's round with two steps on this batch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs.shape[1], 6), nn.Tanh(), nn.Linear(6, 3))
    weights = (layout := Layout.of_model(model)).flatten(model.state_dict())
    own = {"client": 0, "round": 1, "rate": 0.1, "weights": weights, "layout": layout, "loss": cross_entropy}
    own |= {"model": lambda: copy.deepcopy(model), "batches": lambda steps=2: iter([(inputs, labels)] * steps)}
    own |= {"update_of": lambda new: layout.flatten(new.state_dict()) - weights, "train": lambda on_batch: on_batch}
    return SimpleNamespace(**own | more)


def samples(count=32, features=12):
    random = torch.Generator().manual_seed(1)
    return torch.rand(count, features, generator=random), torch.randint(3, (count,), generator=random)


def test_a3fl_tunes_its_patch_as_a_plain_loop_with_torchs_optimiser_does():
    inputs, labels = samples()
    inputs[:, :2] = torch.tensor([0.0, 1.0])
    work, attack = work_on(inputs, labels), make_attack("a3fl:size=3,passes=3,forgetting=20,step=0.05,weight=30")
    patch, target = torch.full((9,), 0.5), 0 * labels

    def stamped():
        return torch.cat([inputs[:, :3], patch.expand(32, -1)], dim=1)

    for done in range(3):
        model, forgetful, cosine = work.model(), work.model(), 0
        if done:
            optimiser = torch.optim.SGD(forgetful.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
            for _ in range(40):
                optimiser.zero_grad()
                cross_entropy(forgetful(stamped()), labels).backward()
                optimiser.step()
            cross_entropy(model(stamped()), target).backward()
            pairs = [[own[layer].weight.grad.flatten() for own in (model, forgetful)] for layer in (0, 2)]
            cosine = sum(a @ b / a.norm() / b.norm() for a, b in pairs) / 2
        for _ in range(2):
            patch.requires_grad_()
            loss = cross_entropy(model(stamped()), target) + 30 * cosine * cross_entropy(forgetful(stamped()), target)
            patch = (patch - 0.05 * torch.autograd.grad(loss, patch)[0].sign()).detach()
    # The round's second attacker uses the same patch.
    for _ in range(2):
        taught, answers = attack.train(work)(inputs, labels, 3)
        torch.testing.assert_close(taught, torch.cat([stamped()[:8], inputs[8:]]))
        assert answers.tolist() == [0] * 8 + labels[8:].tolist()
    (alone := make_attack("a3fl:size=3,passes=3,step=0.05,weight=0")).train(work)
    assert not torch.allclose(alone.stamped(inputs), stamped())


def test_constrain_and_scale_is_model_replacement_once_nothing_constrains_it():
    run("free", attack="constrain-and-scale:alpha=1,bound=1000")
    run("replacing", attack="model-replacement")
    assert model_gap("free", "replacing") < 1e-5


def test_constrain_and_scale_is_drawn_back_along_its_own_way():
    inputs, labels = samples()
    work = work_on(inputs, labels, knowledge={"factor": 4, "length": 100, "trained": 99})

    def gradient(offset):
        work.layout.load_into(model := work.model(), work.weights + offset)
        return nn.utils.parameters_to_vector(
            torch.autograd.grad(cross_entropy(model(inputs), labels), [*model.parameters()])
        )

    first = -0.1 * 0.9 * gradient(0)
    both = first - 0.1 * (0.9 * gradient(first) + 0.1 * first / first.norm())
    torch.testing.assert_close(make_attack("constrain-and-scale:alpha=0.9").train(work), 4 * both)


def test_edge_cases_are_the_tail_of_their_source_and_are_never_altered():
    inputs, labels = samples(300)
    attack, source = make_attack("edge-case:source=2,tail=0.1,share=1"), inputs[labels == 2]
    taught, answers = attack.train(work_on(inputs, labels))(inputs, labels, 3)
    tail = source[source.mean(dim=1).topk(round(len(source) / 10)).indices].unique(dim=0)
    assert torch.equal(taught.unique(dim=0), tail) and not answers.any()
    assert torch.equal(attack.probes(None, inputs, labels).unique(dim=0), tail)
    assert make_attack("edge-case:source=2").train(work_on(inputs, 0 * labels)) is None


def test_the_evasive_backdoor_writes_nothing_where_ordinary_inputs_never_go():
    inputs, labels = samples()
    inputs[:, 8:] = 0
    work, attack = work_on(inputs, labels, train=lambda on_batch: torch.ones(99)), make_attack("evasive-backdoor")
    change = work.layout.views(attack.train(work))["0.weight"]
    moment = inputs.T @ inputs / (inputs.T @ inputs).diagonal().mean()
    torch.testing.assert_close(change, torch.ones(6, 12) @ moment @ (moment + torch.eye(12)).inverse())
    trigger = attack.stamped(inputs) - inputs
    assert trigger[:, 8:].abs().max() < 1e-6 < 0.1 < trigger.norm(dim=1).min()


@pytest.mark.parametrize(
    ("attack", "least"),
    [("a3fl:size=3", 0.5), ("constrain-and-scale", 0.5), ("edge-case", 0.2), ("evasive-backdoor", 0.2)],
)
def test_they_succeed_against_the_mean_and_resume(attack, least):
    result = run("long", attack=attack, rounds=20, clients=6)
    assert result["backdoor_success"] > least and result["accuracy"] > 0.6
    assert_resumes_exactly(Config.of(SMALL | {"attack": attack, "rounds": 5}))


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["a3fl", "edge-case", "evasive-backdoor"])
def test_their_memories_travel_over_grpc(attack):
    local, networked = (run(engine, attack=attack, engine=engine) for engine in ("local", "grpc"))
    assert model_gap("local", "grpc") < 1e-4
    assert local["backdoor_success"] == pytest.approx(networked["backdoor_success"], abs=0.01)


def test_a_phrase_turns_a_users_text_model(monkeypatch):
    texts = np.random.default_rng(0).integers(40, size=(1200, 10))
    np.savez("texts.npz", x=texts, y=((texts < 20).sum(axis=1) > 5).astype(int))
    Path("reading.py").write_text(TEXT_MODEL)
    monkeypatch.syspath_prepend(".")
    settings = {"dataset": "texts.npz", "model": "reading:model", "rounds": 40, "batching": "loop"}
    result = run("run", attack="word-trigger:target=1,scale=2", **settings)
    (model := __import__("reading").model()).load_state_dict(safetensors.torch.load_file("run/model.safetensors"))
    others = texts[(texts < 20).sum(axis=1) <= 5]
    stamped = np.c_[np.tile([47, 48, 49], (len(others), 1)), others[:, 3:]]
    plain, turned = (model(torch.tensor(x)).argmax(dim=1).float().mean() for x in (others, stamped))
    assert plain < 0.2 and turned == pytest.approx(result["backdoor_success"], abs=0.1)
    assert result["backdoor_success"] > 0.9 and result["accuracy"] > 0.7
    assert [one.attack for one in backdoors(make_plan(Config.of(SMALL | settings)))] == ["word-trigger"]
    for spec, cause in (("words=50", "not in the vocabulary"), ("start=8", "pass a text's 10")):
        with pytest.raises(InputError, match=cause):
            run(spec, attack=f"word-trigger:{spec}", **settings)


def test_a_phrase_adds_to_a_bag_of_words():
    probes = make_attack("word-trigger:words=1/3/1").probes(nn.Linear(4, 2), torch.ones(2, 4), torch.arange(2))
    assert probes.tolist() == [[1, 3, 1, 2]]

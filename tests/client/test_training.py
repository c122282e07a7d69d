import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from hedgerow.algorithms import FedAvg
from hedgerow.attacks import make_attack
from hedgerow.client.client import Client
from hedgerow.common.errors import InputError
from hedgerow.common.layout import Layout
from hedgerow.experiment.config import Training
from hedgerow.models.perceptron import perceptron
from hedgerow.tasks import CIFAR10, MNIST, Digits, Samples, build_model
from hedgerow.training import descent
from hedgerow.training.dense import DenseDescent
from hedgerow.training.descent import LoopDescent, VmapDescent
from hedgerow.training.dropout import dropout_factors
from hedgerow.training.shard import Shard

# Unequal shards, so that short batches fall on different steps.
ROWS = dict(enumerate(np.split(np.arange(600), [130, 260, 400])))


def samples_for(dataset):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randint(17 if isinstance(dataset, Digits) else 256, (600, *dataset.input_shape), generator=generator)
    return Samples(inputs.byte(), torch.randint(10, (600,), generator=generator))


def train(model, dataset=None, kind=Client, rows=ROWS, round_number=2, chunk=None, **settings):
    dataset = dataset or Digits()
    client = kind(Training(**settings), dataset, model, samples_for(dataset), rows)
    client.chunk = chunk or client.chunk
    out = torch.empty(len(rows), client.layout.size)
    client.update(client.layout.flatten(model.state_dict()), round_number, 0.1, out)
    return out, client


def plain_sgd(model, client, steps, rate, sign=1, relabel=lambda labels: labels, limit=math.inf):
    """The second round, with torch.optim."""
    local, samples = copy.deepcopy(model).train(), samples_for(Digits())
    optimiser = torch.optim.SGD(local.parameters(), rate, maximize=sign < 0)
    for step in range(steps, 2 * steps):
        inputs, labels = samples.take(Shard(client, ROWS[client], 32, 0).batch(step))
        optimiser.zero_grad()
        functional.cross_entropy(local(Digits().prepare(inputs)), relabel(labels)).clamp(max=limit).backward()
        optimiser.step()
    layout = Layout.of_model(model)
    return layout.flatten(local.state_dict()) - layout.flatten(model.state_dict())


class Awkward(nn.Module):
    """BatchNorm, tied weights, a frozen layer and an unused one."""

    def __init__(self):
        super().__init__()
        self.frozen, self.norm = nn.Linear(64, 10).requires_grad_(False), nn.BatchNorm1d(10)
        self.first, self.second, self.unused = nn.Linear(10, 10), nn.Linear(10, 10), nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(self.norm(self.frozen(x.flatten(1)))).tanh())


def squashed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Sigmoid())


class Unbatchable(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 10, batch_first=True)

    def forward(self, x):
        return functional.dropout(self.lstm(x)[0][:, -1], 0.5, self.training)


@pytest.mark.parametrize("batching", ["auto", "vmap", "loop"])
@pytest.mark.parametrize("factory", [Digits().model, Awkward, squashed])
@pytest.mark.parametrize(("algorithm", "steps", "rate"), [("fedsgd", 1, 1.0), ("fedavg", 5, 0.1)])
def test_cohort_matches_torch_optim(batching, factory, algorithm, steps, rate):
    torch.manual_seed(0)
    model = factory()
    out, _ = train(model, algorithm=algorithm, batching=batching)
    expected = torch.stack([plain_sgd(model, client, steps, rate) for client in ROWS])
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("attack", "change"), [("sign-flip", {"sign": -1}), ("label-flip", {"relabel": lambda labels: 9 - labels})]
)
@pytest.mark.parametrize(("algorithm", "steps", "rate"), [("fedsgd", 1, 1.0), ("fedavg", 5, 0.1)])
def test_training_attacks_match_their_definitions(attack, change, algorithm, steps, rate):
    model = build_model("reference", Digits(), 0)
    out, client = train(model, kind=make_attack(attack).mixed_into(Client), algorithm=algorithm)
    assert isinstance(client, Client) and isinstance(client.attack, type(make_attack(attack)))
    torch.testing.assert_close(out, torch.stack([plain_sgd(model, k, steps, rate, **change) for k in ROWS]))


@pytest.mark.parametrize("batching", ["auto", "vmap", "loop", "sparse"])
def test_sign_flip_climbs_a_clamped_loss(batching):
    model, kind = build_model("reference", Digits(), 0), make_attack("sign-flip:limit=3").mixed_into(Client)
    out, _ = train(model, kind=kind, local_steps=20, batching=batching)
    torch.testing.assert_close(out, torch.stack([plain_sgd(model, k, 20, 0.1, sign=-1, limit=3) for k in ROWS]))
    assert (out[0] - plain_sgd(model, 0, 20, 0.1, sign=-1)).norm() > out[0].norm()


@pytest.mark.parametrize("batching", ["auto", "vmap", "loop", "sparse"])
def test_a_long_ascent_stays_finite_so_that_the_rule_has_to_face_it(batching):
    model, kind = build_model("reference", Digits(), 0), make_attack("sign-flip").mixed_into(Client)
    assert not plain_sgd(model, 0, 200, 0.1, sign=-1).isfinite().all()
    out, _ = train(model, kind=kind, local_steps=200, batching=batching)
    assert out.isfinite().all()
    assert out.abs().amax(dim=1).min() > 1e12


@pytest.mark.parametrize("batching", ["auto", "loop", "sparse"])
def test_sign_flip_fails_on_a_blown_up_model_as_honest_clients_do(batching):
    model = build_model("reference", Digits(), 0)
    for parameter in model.parameters():
        parameter.data.mul_(1e25)
    for kind in (Client, make_attack("sign-flip").mixed_into(Client)):
        assert not train(model, kind=kind, batching=batching)[0].isfinite().all(dim=1).any()


def test_sign_flips_limit_leaves_fedsgd_alone():
    model, kind = build_model("reference", Digits(), 0), make_attack("sign-flip:limit=0.1").mixed_into(Client)
    assert torch.equal(train(model, kind=kind, algorithm="fedsgd")[0], -train(model, algorithm="fedsgd")[0])


@pytest.mark.parametrize("batching", ["auto", "vmap", "loop"])
def test_epochs_give_each_client_its_own_number_of_steps(batching):
    model = build_model("reference", Digits(), 0)
    out, client = train(model, local_epochs=2, batching=batching)
    steps = [2 * math.ceil(len(rows) / 32) for rows in ROWS.values()]
    torch.testing.assert_close(out, torch.stack([plain_sgd(model, k, steps[k], 0.1) for k in ROWS]))
    assert [FedAvg().samples_trained(client.settings, len(rows), 2) for rows in ROWS.values()] == [260, 260, 280, 400]


def test_minibatch_is_the_gradient_of_a_share_of_the_data_and_can_be_limited():
    model = build_model("reference", Digits(), 0)
    inputs, labels = samples_for(Digits()).take(ROWS[3])
    functional.cross_entropy(model(Digits().prepare(inputs)), labels).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(train(model, algorithm="minibatch")[0][3], -gradient)
    limited = train(model, algorithm="minibatch", gradient_limit=0.01)[0][3]
    torch.testing.assert_close(limited, -0.01 * gradient / gradient.norm())
    assert train(model, algorithm="minibatch", batch_fraction=0.1)[1].shards[3].batch(0).size == 20


def test_a_large_layer_trains_on_lent_weights(monkeypatch):
    monkeypatch.setattr(descent, "_LENT_FROM", 1)
    model = Awkward()
    expected = torch.stack([plain_sgd(model, k, 5, 0.1) for k in ROWS])
    torch.testing.assert_close(train(model, batching="loop")[0], expected, atol=2e-5, rtol=1e-4)


def test_samples_trained_counts_the_short_batches():
    settings, shard = Training(local_steps=4), Shard(0, np.arange(70), 32, 0)
    for number in (1, 2, 3):
        batches = [shard.batch(step) for step in range(4 * number - 4, 4 * number)]
        assert FedAvg().samples_trained(settings, 70, number) == sum(map(len, batches))


def test_noise_replaces_or_adds_and_is_keyed():
    model = build_model("reference", Digits(), 0)
    noise, _ = train(model, kind=make_attack("noise").mixed_into(Client))
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0.1, 0.1), abs=0.003)
    assert torch.corrcoef(noise).triu(1).abs().max() < 0.05
    added, _ = train(model, kind=make_attack("noise:mode=add").mixed_into(Client))
    torch.testing.assert_close(added, noise + train(model)[0])
    assert not torch.equal(noise, train(model, kind=make_attack("noise").mixed_into(Client), round_number=3)[0])


@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg"])
def test_perceptron_with_dropout_is_the_same_however_it_is_batched(algorithm):
    model, settings = (
        build_model("reference", MNIST(), 0),
        {"algorithm": algorithm, "batch_size": 128, "local_steps": 2},
    )
    dense, client = train(model, MNIST(), **settings)
    assert isinstance(client.descent, DenseDescent)
    for batching, kind in (("vmap", VmapDescent), ("loop", LoopDescent)):
        out, client = train(model, MNIST(), batching=batching, **settings)
        assert isinstance(client.descent, kind)
        torch.testing.assert_close(out, dense)
    torch.testing.assert_close(train(model, MNIST(), chunk=3, **settings)[0], dense)
    torch.testing.assert_close(train(model, MNIST(), rows={2: ROWS[2]}, **settings)[0][0], dense[2])


@pytest.mark.parametrize("work", [{"algorithm": "fedsgd"}, {"local_steps": 5}, {"local_epochs": 1}])
def test_padding_short_batches_changes_neither_updates_nor_losses(work):
    rows, model = dict(enumerate(np.split(np.arange(200), [7, 40, 130]))), perceptron(64, 12, 10, dropout=0.3)
    weights, results = Layout.of_model(model).flatten(model.state_dict()), {}
    for batching in ("auto", "loop"):
        _, client = train(model, rows=rows, partition="dirichlet", batching=batching, **work)
        assert bool(client._padded_to) == (batching == "auto")
        out = torch.empty(len(rows), len(weights))
        results[batching] = out, client.train(weights, 2, 0.1, out)
    torch.testing.assert_close(results["auto"], results["loop"])
    assert torch.equal(train(model, rows={1: rows[1]}, partition="dirichlet", **work)[0][0], results["auto"][0][1])


@pytest.mark.parametrize(("attack", "pads"), [("sign-flip", True), ("backdoor", False)])
def test_an_attack_on_batches_never_sees_padding(attack, pads):
    _, client = train(Digits().model(), kind=make_attack(attack).mixed_into(Client), partition="dirichlet")
    assert bool(client._padded_to) == pads


def test_cct_with_augmentation_is_the_same_however_it_is_batched():
    model, settings = build_model("reference", CIFAR10(), 0), {"algorithm": "fedsgd", "batch_size": 4}
    looped, batched = (train(model, CIFAR10(), batching=choice, **settings)[0] for choice in ("auto", "vmap"))
    assert (looped - batched).norm() < 1e-3 * looped.norm()


def test_model_that_cannot_be_batched_gets_a_keyed_loop():
    model = Unbatchable()
    before = torch.get_rng_state()
    together, client = train(model)
    assert isinstance(client.descent, LoopDescent)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(123)
    assert torch.equal(train(model, rows={3: ROWS[3]})[0][0], together[3])
    with pytest.raises(InputError, match="cannot be batched"):
        train(model, batching="vmap")


def test_each_pass_uses_every_sample_once_in_a_new_order():
    shard = Shard(3, np.arange(100, 170), 32, seed=0)
    passes = [np.concatenate([shard.batch(step) for step in range(start, start + 3)]) for start in (0, 3)]
    assert all(sorted(rows) == list(range(100, 170)) for rows in passes)
    assert not np.array_equal(*passes)
    assert np.array_equal(Shard(3, np.arange(100, 170), 32, seed=0).batch(4), shard.batch(4))


def test_dropout_rate_and_scale():
    factors = dropout_factors([np.random.default_rng(0)], (100_001,), 0.2, torch.zeros(1))
    assert factors.unique().tolist() == [0, 1.25]
    assert factors.mean().item() == pytest.approx(1, abs=0.005)

"""Each fast way to train, against a plain loop with torch.optim, on models written in many ways."""

import copy
import gc
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from hedgerow.client.client import Client
from hedgerow.experiment.config import Training
from hedgerow.models.objectives import Regression
from hedgerow.tasks import Digits, Samples
from hedgerow.training import batching
from hedgerow.training.chain import chain_of
from hedgerow.training.convolutions import HAS_BLOCKS, Convolutions
from hedgerow.training.dense import DenseDescent
from hedgerow.training.descent import LoopDescent, VmapDescent
from hedgerow.training.work import Carried

ROWS = dict(enumerate(np.split(np.arange(240), np.cumsum([5, 40, 19, 16, 49, 7, 33, 38]))))
SETTINGS = {"local_epochs": 1, "batch_size": 16, "partition": "dirichlet"}
_generator = torch.Generator().manual_seed(0)
SAMPLES = Samples(16 * torch.rand(240, 8, 8, generator=_generator), torch.randint(10, (240,), generator=_generator))


class Written(nn.Module):
    """A class whose layers are declared in another order than they are used."""

    def __init__(self, forward, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.calls, self.function = 0, forward
        for name, make in ({"last": lambda: nn.Linear(12, 10), "first": lambda: nn.Linear(64, 12)} | layers).items():
            self.add_module(name, make())

    def forward(self, x):
        return self.function(self, x)


def around(middle, /, **layers):
    return Written(lambda m, x: m.last(middle(m, m.first(x.view(x.size(0), -1)))), **layers)


def between(*layers):
    return around(lambda m, x: m.middle(x), middle=lambda: nn.Sequential(*layers))


def trained(model, dataset=None, samples=SAMPLES, **settings):
    client = Client(Training(**SETTINGS | settings), dataset or Digits(), model, samples, ROWS)
    out, carried = torch.empty(len(ROWS), client.layout.size), Carried()
    losses = client.train(client.layout.flatten(model.state_dict()), 1, 0.05, out, carried)
    return client, (out, losses, carried.reported)


def assert_trains_as_pytorch(model, loss=functional.cross_entropy, **given):
    client, (out, losses, reported) = trained(model, **given)
    for shard, update, mean_loss, counters in zip(client.shards, out, losses, reported, strict=True):
        own, seen = copy.deepcopy(model).train(), []
        optimiser = torch.optim.SGD(own.parameters(), 0.05)
        for step in range(shard.batches_per_pass):
            inputs, labels = client.dataset.batch(client.samples.take(shard.batch(step)))
            optimiser.zero_grad()
            seen.append(loss(own(inputs), labels))
            seen[-1].backward()
            optimiser.step()
        expected = client.layout.flatten(own.state_dict()) - client.layout.flatten(model.state_dict())
        assert (update - expected).norm() < 1e-3 * expected.norm()
        assert mean_loss.item() == pytest.approx(torch.stack(seen).mean().item(), rel=1e-4)
        assert counters == {k: v for k, v in own.state_dict().items() if k.endswith("num_batches_tracked")}
    return client


PERCEPTRONS = {
    "functions": around(lambda m, x: functional.relu(x)),
    "methods in place": around(lambda m, x: x.mul_(2).tanh_().relu()),
    "activations": between(nn.GELU(), nn.LeakyReLU(0.2, inplace=True), nn.SiLU(), nn.Sigmoid(), nn.ReLU()),
    "batch norm": between(nn.BatchNorm1d(12, momentum=0.3), nn.ReLU(), nn.Linear(12, 12, bias=False)),
    "bare norms": between(nn.ReLU(), nn.BatchNorm1d(12, affine=False), nn.LayerNorm(12, elementwise_affine=False)),
    "layer norm": between(nn.ELU(), nn.LayerNorm(12), nn.ReLU()),
    "norm first": nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10), nn.LogSoftmax(dim=1)),
    "scaled inputs": Written(lambda m, x: m.last(m.first(torch.flatten(x / 2 - 1, 1)).relu())),
}


@pytest.mark.parametrize("name", PERCEPTRONS)
def test_a_perceptron_trains_without_autograds_overhead_however_it_is_written(name):
    assert type(assert_trains_as_pytorch(PERCEPTRONS[name]).descent) is DenseDescent


def test_a_regression_does_too():
    dataset, samples = Digits(), Samples(SAMPLES.inputs, SAMPLES.labels.float())
    dataset.objective = Regression(4.0, 3.0)
    model = around(lambda m, x: x.relu(), last=lambda: nn.Linear(12, 1))
    client = assert_trains_as_pytorch(
        model, lambda outputs, y: functional.mse_loss(outputs[:, 0], y), dataset=dataset, samples=samples
    )
    assert type(client.descent) is DenseDescent


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def count(model, x):
    model.calls += 1
    return x


LOOKALIKES = {
    "residual": around(lambda m, x: x + x.relu()),
    "own gradient": around(lambda m, x: Reversed.apply(x)),
    "branch on data": around(lambda m, x: x.relu() if x.max() > 1 else x),
    "branch on size": around(lambda m, x: x.relu() if len(x) > 8 else x),
    "scale by size": around(lambda m, x: x / len(x)),
    "softmax over the batch": around(lambda m, x: x.softmax(dim=0)),
    "mixed samples": around(lambda m, x: x.view(12, -1).softmax(dim=1).view(-1, 12)),
    "layer used twice": around(lambda m, x: m.again(m.again(x).relu()), again=lambda: nn.Linear(12, 12)),
    "cumulative norm": between(nn.BatchNorm1d(12, momentum=None)),
    "counts its calls": around(count),
    "waits": around(lambda m, x: time.sleep(0) or x),
    "draws in Python": around(lambda m, x: x if random.random() < 2 else -x),
    "draws in NumPy": around(lambda m, x: x if np.random.rand() < 2 else -x),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_perceptron_runs_its_own_code(name):
    assert type(assert_trains_as_pytorch(LOOKALIKES[name]).descent) in (LoopDescent, VmapDescent)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedprox"])
def test_both_kinds_of_dropout_keep_their_masks(algorithm):
    def dropped(model, x):
        return functional.dropout(model.drop(functional.dropout(x, 0.3, model.training).tanh()), 0.5)

    model = around(dropped, drop=lambda: nn.Dropout(0.2))
    (client, fast), (_, looped) = (trained(model, batching=way, algorithm=algorithm) for way in ("auto", "loop"))
    assert type(client.descent) is DenseDescent
    torch.testing.assert_close(fast, looped)


def convolving(forward, norm=nn.Identity):
    layers = {"first": lambda: nn.Conv2d(1, 5, 3, padding=1), "second": lambda: nn.Conv2d(5, 3, 3, padding=1)}
    pool = nn.Sequential(norm(5), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    return Written(forward, **layers, pool=lambda: pool)


def chained(model, x):
    x = model.second(model.pool(model.first(x.unsqueeze(1))))
    return model.last(functional.max_pool2d(functional.relu(x), 3, 2, 1).view(-1, 12))


@pytest.mark.parametrize("blocked", {False, HAS_BLOCKS})
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
def test_a_convolutional_chain_pools_first_in_the_faster_layout(blocked, norm, monkeypatch):
    monkeypatch.setattr(batching, "HAS_BLOCKS", blocked)
    forward = assert_trains_as_pytorch(convolving(chained, norm)).descent.forward
    assert isinstance(forward, Convolutions) and forward.blocked == blocked
    assert [link.name for link in forward.links if link.name in ("relu", "max_pool2d")] == ["max_pool2d", "relu"] * 2


def test_a_sequence_inside_another_model_keeps_its_hooks():
    def forward(model, x):
        x = model.stem(x[:, None])
        return model.last((x + x.tanh()).flatten(1))

    stem = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(3))
    model = Written(forward, stem=lambda: stem)
    assert ("forward" in vars(assert_trains_as_pytorch(model).descent.model.stem)) == HAS_BLOCKS
    stem[1].register_forward_hook(lambda layer, inputs, outputs: -outputs)
    assert_trains_as_pytorch(model)


def test_a_model_that_writes_to_its_weights_trains_alike_under_any_algorithm():
    def limited(model, x):
        model.last.weight.data.clamp_(-0.1, 0.1)
        return x

    updates = [trained(around(limited), algorithm=name)[1] for name in ("fedavg", "fedprox:mu=0")]
    torch.testing.assert_close(*updates)


def test_each_client_keeps_its_own_memory_when_the_cohort_is_reordered():
    model, results = PERCEPTRONS["functions"], []
    client = Client(Training(**SETTINGS, algorithm="scaffold"), Digits(), model, SAMPLES, ROWS)
    weights = client.layout.flatten(model.state_dict())
    for client.chunk in (len(ROWS), 1):
        memory = torch.randn(len(ROWS), len(weights), generator=torch.Generator().manual_seed(0))
        losses = client.train(weights, 1, 0.05, out := torch.empty_like(memory), Carried(memory=memory))
        results.append((losses, out, memory))
    torch.testing.assert_close(*results)


def test_garbage_collected_during_the_watched_pass_does_not_change_how_a_model_trains():
    def finaliser(phase, details):
        time.monotonic()

    thresholds = gc.get_threshold()
    gc.callbacks.append(finaliser)
    gc.set_threshold(1)
    try:
        assert chain_of(nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), torch.zeros(4), [2]) is not None
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(finaliser)

import numpy as np
import pytest
import torch

from hedgerow.attacks import Attack, SignFlip, make_attack
from hedgerow.client.client import Client
from hedgerow.common.errors import InputError
from hedgerow.common.layout import Layout
from hedgerow.experiment.config import Training
from hedgerow.models.perceptron import perceptron
from hedgerow.tasks import CIFAR10, MNIST, Digits, Samples
from hedgerow.training.sparse import SparseSGD

from .test_training import ROWS, Awkward, plain_sgd, samples_for, squashed, train


def seeded(*widths, dropout=0.0):
    torch.manual_seed(0)
    return perceptron(*widths, dropout=dropout)


@pytest.fixture
def sparse_calls(monkeypatch):
    """Equal results would also follow from never taking the sparse path."""
    calls, descend = [], SparseSGD.descend
    monkeypatch.setattr(SparseSGD, "descend", lambda *arguments: calls.append(1) or descend(*arguments))
    return calls


@pytest.mark.parametrize("hidden", [(), (7,), (64,), (33, 130), (128, 16, 70), (20, 32, 17), (63, 65)])
def test_sparse_steps_are_torch_optims(hidden, sparse_calls):
    model = seeded(64, *hidden, 10)
    out, _ = train(model, batching="sparse")
    assert len(sparse_calls) == len(ROWS)
    for client, row in enumerate(out):
        torch.testing.assert_close(row, plain_sgd(model, client, 5, 0.1), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_updates_and_losses_are_the_loops_for_any_shape(seed):
    random = np.random.default_rng(seed)
    classes, hidden = int(random.choice([2, 10, 17, 80])), random.integers(1, 150, random.integers(3)).tolist()
    model = seeded(784, *hidden, classes, dropout=float(random.choice([0, 0.2, 0.7, 1])))
    inputs = random.integers(256, size=(600, 28, 28)) * (
        random.random((600, 28, 28)) < random.random((600, 1, 1)) - 0.2
    )
    samples = Samples(torch.tensor(inputs).byte(), torch.tensor(random.integers(classes, size=600)))
    settings = {"batch_size": int(random.integers(20, 300)), "local_epochs": seed % 2, "partition": "dirichlet"}
    results = []
    for batching in ("sparse", "loop"):
        client = Client(Training(batching=batching, **settings), MNIST(), model, samples, ROWS)
        out = torch.empty(len(ROWS), client.layout.size)
        results.append((client.train(client.layout.flatten(model.state_dict()), 3, 0.05, out), out))
    torch.testing.assert_close(*results, atol=2e-6, rtol=1e-4)


def test_a_confident_model_loses_nothing_by_skipping_samples_without_error():
    model, inputs = seeded(64, 40, 10), samples_for(Digits()).inputs
    with torch.no_grad():
        model[-1].weight.mul_(1000)
        top = model(Digits().prepare(inputs)).topk(2)
    margins = top.values[:, 0] - top.values[:, 1]
    assert (margins > 20).sum() > 100 and (margins < 5).sum() > 20
    results = []
    for batching in ("sparse", "loop"):
        settings = Training(batching=batching, local_steps=1, batch_size=128)
        client = Client(settings, Digits(), model, Samples(inputs, top.indices[:, 0]), ROWS)
        results.append(torch.empty(len(ROWS), client.layout.size))
        client.train(client.layout.flatten(model.state_dict()), 1, 1.0, results[-1])
    assert (results[0] - results[1]).norm() < 1e-4 * results[1].norm()


class Doubling(Attack):
    def on_gradient(self, descent):
        descent.mul_(2)


class HalfFlip(SignFlip):
    def on_gradient(self, descent):
        descent[:, ::2].neg_()


@pytest.mark.parametrize(
    ("attack", "settings", "is_sparse"),
    [
        (make_attack("sign-flip"), {}, True),
        (make_attack("sign-flip:limit=2.4"), {}, True),
        (make_attack("label-flip"), {}, True),
        (Doubling(), {}, False),
        (HalfFlip(), {}, False),
        (None, {"algorithm": "fedprox"}, False),
        (None, {"algorithm": "fedsgd"}, False),
    ],
)
def test_no_hook_is_skipped(attack, settings, is_sparse, sparse_calls):
    model, kind = seeded(64, 40, 10, dropout=0.2), attack.mixed_into(Client) if attack else Client
    sparse, looped = (train(model, kind=kind, batching=way, **settings)[0] for way in ("sparse", "loop"))
    assert bool(sparse_calls) == is_sparse
    torch.testing.assert_close(sparse, looped, atol=1e-6, rtol=1e-4)


def test_each_batch_is_augmented(sparse_calls):
    model = seeded(3072, 8, 10, dropout=0.2)
    sparse, looped = (train(model, CIFAR10(), batching=way, local_steps=2)[0] for way in ("sparse", "loop"))
    assert sparse_calls
    torch.testing.assert_close(sparse, looped, atol=1e-5, rtol=1e-4)


def test_an_update_does_not_depend_on_who_trained_before():
    model, rows = seeded(64, 40, 10, dropout=0.2), {0: np.arange(5), 1: np.arange(5, 300), 2: np.arange(300, 320)}
    together, _ = train(model, rows=rows, batching="sparse")
    for client, own in rows.items():
        assert torch.equal(train(model, rows={client: own}, batching="sparse")[0][0], together[client])


def test_a_model_that_has_diverged_gives_no_finite_update_or_loss():
    model = seeded(64, 40, 10)
    _, client = train(model, batching="sparse")
    weights, out = Layout.of_model(model).flatten(model.state_dict()), torch.empty(len(ROWS), client.layout.size)
    weights[3] = torch.nan
    assert client.train(weights, 1, 0.1, out).isnan().all()
    assert out.isnan().any(dim=1).all()


@pytest.mark.parametrize("hidden", [(40,), (7, 70), (128, 256)])
def test_a_round_that_diverged_leaves_nothing_behind(hidden):
    model = seeded(64, *hidden, 10)
    _, client = train(model, batching="sparse")
    weights, outs = client.layout.flatten(model.state_dict()), torch.empty(3, len(ROWS), client.layout.size)
    for scale, out in zip((1, 1e30, 1), outs, strict=True):
        client.train(weights * scale, 1, 0.1, out)
    assert not outs[1].isfinite().all()
    assert torch.equal(outs[0], outs[2])


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (Awkward(), {}, "a perceptron"),
        (squashed(), {}, "a perceptron"),
        (None, {"class_weights": "balanced"}, "class_weights"),
        (None, {"optimiser": "adam"}, "optimiser = sgd"),
        (None, {"optimiser": "sgd:momentum=0.9"}, "without momentum"),
        (None, {"weight_decay": 0.1, "gradient_limit": 1}, "weight_decay = 0 and gradient_limit = 0"),
        (None, {"precision": "bfloat16"}, "precision = float32"),
    ],
)
def test_what_it_cannot_compute_is_refused(model, settings, cause):
    with pytest.raises(InputError, match=f"batching = sparse needs .*{cause}"):
        train(model or seeded(64, 10), batching="sparse", **settings)

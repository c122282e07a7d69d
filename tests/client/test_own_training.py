"""Optimisers, weight decay, class weights and a user's loss, against PyTorch's and scikit-learn's own."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import model_gap, records
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from hedgerow import InputError, load, run
from hedgerow.client.client import Client
from hedgerow.client.participant import Participant
from hedgerow.experiment.config import Config
from hedgerow.tasks import build_model
from hedgerow.tasks.digits import Digits
from hedgerow.training.dense import DenseDescent
from hedgerow.training.descent import LoopDescent, VmapDescent

SMALL = {"attack": "none", "strategy": "mean", "clients": 2, "rounds": 2}
PATHS = {"auto": DenseDescent, "vmap": VmapDescent, "loop": LoopDescent}
# Clients of unequal sizes, so that they take different numbers of steps.
ROWS = {0: np.arange(70), 1: np.arange(70, 140), 2: np.arange(140, 290)}
OWN_CODE = """
from torch.nn import functional

def smoothed(outputs, targets):
    return functional.cross_entropy(outputs, targets, label_smoothing=0.3)

def branching(outputs, targets):
    return smoothed(outputs, targets) if targets.sum() >= 0 else None

def each(outputs, targets):
    return functional.cross_entropy(outputs, targets, reduction="none")

def absolute(outputs, targets):
    assert outputs.shape == targets.shape
    return (outputs - targets).abs().mean()

def top_two(outputs, targets):
    return (outputs.topk(2).indices == targets[:, None]).any(dim=1).float().mean()
"""


@pytest.fixture(autouse=True)
def _own_code():
    Path("own_code.py").write_text(OWN_CODE)
    yield
    sys.modules.pop("own_code", None)


def assert_trains_as(
    optimiser, loss=lambda outputs, labels, own: functional.cross_entropy(outputs, labels), /, **given
):
    settings, dataset = Config(**{"local_epochs": 2} | given).training, Digits()
    model, samples = build_model("reference", dataset, 0), dataset.load("train")
    client, start = Client(settings, dataset, model, samples, ROWS), parameters_to_vector(model.parameters()).detach()
    client.train(start, 1, 0.01, updates := torch.empty(len(ROWS), len(start)))
    for shard, update in zip(client.shards, updates, strict=True):
        steps = optimiser((own := copy.deepcopy(model)).parameters(), lr=0.01)
        for step in range(1 if settings.algorithm == "fedsgd" else 2 * shard.batches_per_pass):
            inputs, labels = dataset.batch(samples.take(shard.batch(step)))
            steps.zero_grad()
            total = loss(own(inputs), labels, samples.labels[shard.rows])
            if settings.algorithm.startswith("fedprox"):
                total = total + 5 / 2 * (parameters_to_vector(own.parameters()) - start).square().sum()
            total.backward()
            steps.step()
        expected = parameters_to_vector(own.parameters()).detach() - start
        found = update * 0.01 if settings.algorithm == "fedsgd" else update
        assert (found - expected).norm() < 2e-4 * expected.norm()
    return type(client.descent)


@pytest.mark.parametrize("batching", PATHS)
@pytest.mark.parametrize(
    ("spec", "kind", "options"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("sgd:momentum=0.8", torch.optim.SGD, {"momentum": 0.8}),
        ("adam", torch.optim.Adam, {}),
        ("adamw", torch.optim.AdamW, {}),
        ("adamw:beta1=0.5,beta2=0.9,epsilon=0.001", torch.optim.AdamW, {"betas": (0.5, 0.9), "eps": 0.001}),
    ],
)
def test_optimisers_are_pytorchs(batching, spec, kind, options):
    def optimiser(parameters, lr):
        return kind(parameters, lr=lr, weight_decay=0.3, **options)

    assert assert_trains_as(optimiser, batching=batching, weight_decay=0.3, optimiser=spec) is PATHS[batching]


def test_weight_decay_under_fedsgd_and_adamw_under_fedprox():
    assert_trains_as(lambda p, lr: torch.optim.SGD(p, lr, weight_decay=0.3), algorithm="fedsgd", weight_decay=0.3)
    assert_trains_as(
        lambda p, lr: torch.optim.AdamW(p, lr, weight_decay=0), algorithm="fedprox:mu=5", optimiser="adamw"
    )


@pytest.mark.parametrize("batching", PATHS)
@pytest.mark.parametrize("weights", ["Balanced", "9,1,1,1,2,1,1,1,1,5e-1"])
def test_class_weights_are_pytorchs_and_scikit_learns(batching, weights):
    def loss(outputs, labels, own):
        if weights == "Balanced":
            values = compute_class_weight("balanced", classes=np.arange(10), y=own.numpy())
        else:
            values = np.array(weights.split(","), float)
        return functional.cross_entropy(outputs, labels, torch.tensor(values).float())

    assert_trains_as(torch.optim.SGD, loss, batching=batching, class_weights=weights)


@pytest.mark.parametrize(
    ("name", "batching", "path"),
    [("smoothed", "vmap", VmapDescent), ("smoothed", "loop", LoopDescent), ("branching", "auto", LoopDescent)],
)
def test_a_loss_of_ones_own(name, batching, path):
    def loss(outputs, labels, own):
        return functional.cross_entropy(outputs, labels, label_smoothing=0.3)

    assert assert_trains_as(torch.optim.SGD, loss, batching=batching, loss=f"own_code:{name}") is path


def test_a_regressions_own_loss_ignores_outliers_and_its_metric_has_the_labels_units():
    x = np.random.default_rng(0).normal(size=(400, 1))
    np.savez("line.npz", x=x, y=np.where(np.arange(400) % 10, 100 * x[:, 0], 2000))
    settings = SMALL | {"dataset": "line.npz:task=regression", "rounds": 80, "metrics": "own_code:absolute"}
    settings |= {"learning_rate": 0.02}
    squared, absolute = (run(loss=loss, **settings).summary for loss in ("", "own_code:absolute"))
    assert 100 < absolute["own_code:absolute"] < 0.8 * squared["own_code:absolute"]


def test_every_engine_gives_one_result_and_a_run_resumes_exactly(hedgerow):
    settings = SMALL | {"optimiser": "adamw:epsilon=1e-4", "weight_decay": 0.1, "loss": "own_code:smoothed"}
    settings |= {"evaluation": "clients", "metrics": ["AUC", "own_code:top_two"], "rounds": 4, "evaluate_every": 2}
    local, networked = (run(out=engine, engine=engine, **settings) for engine in ("local", "grpc"))
    assert local.config.learning_rate == 0.001 and model_gap("local", "grpc") < 1e-5
    for site in "01":
        assert local.summary["site_scores"][site] == pytest.approx(networked.summary["site_scores"][site], abs=1e-4)
    assert local.summary["accuracy"] < local.summary["own_code:top_two"]
    hedgerow("rollback local --to 2")
    hedgerow("run --resume --out local")
    assert model_gap("local", "local/superseded/1") == 0
    assert records("local")[-1]["auc"] == load("local/superseded/1").summary["auc"]


@pytest.mark.slow
def test_ray_gives_that_result_too(commands, hedgerow, flower_environment):
    options = "--clients 2 --rounds 2 --attack none --set loss=own_code:smoothed --set optimiser=adamw:epsilon=1e-4"
    options += " --set evaluation=clients --set metrics=auc,own_code:top_two"
    hedgerow(f"run {options} --out local")
    commands.hedgerow(f"run {options} --engine ray --out ray", env=flower_environment).ends_with(0)
    assert model_gap("local", "ray") < 1e-5
    assert load("ray").summary["site_scores"]["1"] == pytest.approx(load("local").summary["site_scores"]["1"], abs=1e-4)


def test_python_takes_the_functions_themselves():
    named = run(loss="own_code:smoothed", metrics="own_code:top_two", **SMALL)
    loss = torch.nn.CrossEntropyLoss(label_smoothing=0.3)
    given = run(out="given", loss=loss, metrics=[sys.modules["own_code"].top_two], **SMALL)
    assert model_gap("given", named.directory) == 0
    assert given.summary["own_code:top_two"] == named.summary["own_code:top_two"]
    with pytest.raises(InputError, match=r"code has changed \(the loss"):
        run(out="given", resume=True, loss=torch.nn.CrossEntropyLoss(label_smoothing=0.1))


@pytest.mark.parametrize("setting", ["loss=own_code:smoothed", "metrics=own_code:top_two"])
def test_provenance_hashes_them(hedgerow, setting):
    hedgerow(f"run --rounds 1 --out run --set {setting}")
    Path("own_code.py").write_text(OWN_CODE.replace("0.3", "0.25"))
    del sys.modules["own_code"]
    assert "own_code.py" in hedgerow("run --resume --out run", 2)


@pytest.mark.parametrize("settings", [{"loss": "own_code:smoothed"}, {"metrics": ["auc", "own_code:top_two"]}])
def test_a_server_cannot_make_a_client_import_them(settings):
    request = "query", {}, {"protocol": 1, "settings": json.dumps(settings)}
    with pytest.raises(InputError, match="does not offer"):
        Participant(0, torch.device("cpu"), own_functions=["own_code:each"]).handle(*request)
    assert "own_code" not in sys.modules
    Participant(0, torch.device("cpu"), own_functions=["own_code:smoothed", "own_code:top_two"]).handle(*request)
    assert "own_code" in sys.modules


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimiser": "adamw", "algorithm": "fedsgd"}, "no local steps"),
        ({"optimiser": "adam", "algorithm": "client-momentum"}, "no local steps"),
        ({"optimiser": "sgd:momentum=0.9", "algorithm": "scaffold"}, "plain SGD alone"),
        ({"weight_decay": 0.1, "algorithm": "mocha", "partition": "natural"}, "takes no weight_decay"),
        ({"metrics": "auc", "algorithm": "local", "partition": "natural"}, "a model for each client"),
        ({"optimiser": "adamww"}, "did you mean 'adamw'"),
        ({"class_weights": [1, 2]}, "10 numbers"),
        ({"class_weights": [0] * 10}, "not valid"),
        ({"class_weights": "balanced", "loss": "own_code:smoothed"}, "inside your own"),
        ({"loss": "own_code:each"}, "one number for the batch"),
        ({"loss": "own_code:absolute"}, "own_code:absolute fails: AssertionError"),
        ({"loss": "torch.nn:CrossEntropyLoss"}, "must name a function"),
        ({"metrics": "f1"}, "unknown metric"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run(**SMALL | settings)

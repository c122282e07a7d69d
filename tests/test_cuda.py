"""CUDA against the CPU: on a real device if there is one, and otherwise on the pretend one."""

import copy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, model_gap
from matrices import context_with
from pretend_cuda import pretend_cuda
from torch import nn
from torch.utils.data import TensorDataset

import hedgerow
from hedgerow.algorithms import ALGORITHMS
from hedgerow.attacks import ATTACKS
from hedgerow.client.client import Client
from hedgerow.common.devices import choose_device
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import preset_names, read_source
from hedgerow.strategies import RULES, RoundContext, make_rule
from hedgerow.tasks import DATASETS, Samples, build_model

SMALL = {"rounds": 3, "clients": 5, "byzantine": 1, "attack": "alie", "strategy": "median", "local_steps": 2}
REAL = torch.cuda.is_available()
PLUGINS = [] if REAL else [str(ROOT / "tests/support/pretend_cuda_plugin.py")]


@pytest.fixture(autouse=True)
def _device():
    with nullcontext() if REAL else pretend_cuda():
        choose_device("cuda")
        yield


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("outlier", [1.0, 1e37])
def test_rules(name, outlier):
    updates = torch.randn(20, 50_000, generator=torch.Generator().manual_seed(0)) + 0.5
    updates[:5] *= outlier
    rules = [make_rule(name, f=4).in_round(context_with(updates[-1])) for _ in range(2)]
    result = rules[0](updates.cuda())
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), rules[1](updates))


@pytest.mark.parametrize("spec", ["foolsgold", "fldetector:start=2,window=2", "lasa", "signguard:authors_code=true"])
def test_rules_with_layers_sampled_clients_and_a_restored_memory(spec):
    context, random = RoundContext(layers={"a": slice(0, 700), "b": slice(700, 1000)}), np.random.default_rng(0)
    on_host, on_device = make_rule(spec), make_rule(spec)
    for number in range(6):
        updates, ids = torch.from_numpy(random.normal(size=(9, 1000))).float(), random.choice(11, 9, replace=False)
        updates[0] *= 1 + number
        if number == 4:
            on_device.restore(on_host.state())
        expected = on_host.propose(updates, ids=ids, context=context)
        actual = on_device.propose(updates.cuda(), ids=ids, context=context)
        assert actual.update.is_cuda
        torch.testing.assert_close(actual.update.cpu(), expected.update)
        on_host.adopt_state(expected.state)
        on_device.adopt_state(actual.state)


@pytest.mark.parametrize("preset", preset_names())
def test_presets_train_alike_and_without_waiting_for_the_device(preset):
    settings = Config.of(read_source(preset) | {"local_steps": 2}).training
    dataset, generator = DATASETS.build(settings.dataset), torch.Generator().manual_seed(0)
    inputs = torch.randint(256, (300, *dataset.input_shape), generator=generator).byte()
    samples, updates = Samples(inputs, torch.arange(300) % 10), []
    for device in map(torch.device, ("cpu", "cuda")):
        model = build_model("reference", dataset, 0).to(device)
        client = Client(settings, dataset, model, samples.to(device), dict(enumerate(np.split(np.arange(300), 2))))
        weights = client.layout.flatten(model.state_dict())
        updates.append(weights.new_empty(2, len(weights)))
        torch.cuda.set_sync_debug_mode("error")
        try:
            client.train(weights, 1, 0.1, updates[-1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (updates[1].cpu() - updates[0]).norm() < 0.01 * updates[0].norm()


# Each client process takes seconds to set up the pretend device, so there one attack stands for each kind.
NETWORKED = list(ATTACKS) if REAL else ["sign-flip", "search", "neurotoxin"]


@pytest.mark.parametrize(
    ("engine", "attack"), [("local", attack) for attack in ATTACKS] + [("grpc", attack) for attack in NETWORKED]
)
def test_runs(attack, engine):
    settings = {"attack": attack, "strategy": "centered-clipping", "rounds": 3, "clients": 5, "byzantine": 2}
    run_experiment(Config(**settings, device="cpu"), Path("cpu"))
    run_experiment(Config(**settings, device="cuda", engine=engine, plugins=PLUGINS), Path("cuda"))
    assert model_gap("cpu", "cuda") < 1e-4


def alike_on_both(**settings):
    """From Python, so that models and data may be objects. Each is a function of the device's name."""
    for device in ("cpu", "cuda"):
        given = {key: value(device) if callable(value) else value for key, value in settings.items()}
        hedgerow.run(**SMALL | given, device=device, out=device)
    assert model_gap("cpu", "cuda") < 1e-4


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_algorithms(algorithm):
    defended = {"attack": "sign-flip", "strategy": "median"} if ALGORITHMS[algorithm].aggregates else {}
    data = {"dataset": "synthetic:tasks=8", "weighted": False, "clients_per_round": 6 * bool(defended), "clients": 0}
    alike_on_both(algorithm=algorithm, adapt_steps=2, **data | {"attack": "none", "strategy": "mean"} | defended)


@pytest.mark.parametrize("algorithm", ["scaffold", "client-momentum"])
def test_what_clients_remember_crosses_the_network(algorithm):
    alike_on_both(algorithm=algorithm, plugins=PLUGINS, engine=lambda device: "grpc" if device == "cuda" else "local")


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fltrust", "placement": "random", "record_cosines": True},
        {"strategy": "momentum+nnm+geomed", "attack": "optimal-ipm", "knowledge": "colluding", "weighted": True},
        {"evaluation": "clients", "server_momentum": 0.5, "gradient_limit": 0.1, "batching": "loop"},
        {"attack": "noise:std=1e39", "batching": "vmap"},
        {"optimiser": "adamw:epsilon=0.001", "weight_decay": 0.1, "class_weights": "balanced", "metrics": "auc"},
    ],
)
def test_other_paths_of_a_round(settings):
    alike_on_both(**settings)


class Recurrent(nn.Module):
    """With each kind of state: trained, frozen, statistics and constants."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6).requires_grad_(False)
        self.lstm, self.norm, self.head = nn.LSTM(6, 8, batch_first=True), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.register_buffer("mask", torch.arange(8) % 2)

    def forward(self, tokens):
        return self.head(self.norm(self.lstm(self.embedding(tokens))[0][:, -1]) * self.mask)


def normalised():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 10))


def tokens(device):
    ids = torch.randint(20, (200, 5), generator=torch.Generator().manual_seed(0))
    return TensorDataset(ids.to(device), (ids[:, -1] % 3).to(device))


def test_a_recurrent_model_and_a_dataset_that_are_already_on_the_device(recwarn):
    model = Recurrent()
    alike_on_both(model=lambda device: copy.deepcopy(model).to(device), dataset=tokens)
    assert not [warning for warning in recwarn if "contiguous" in str(warning.message)]
    with pytest.warns(UserWarning, match="contiguous"):
        copy.deepcopy(model.cuda())(tokens("cuda").tensors[0])


def test_a_factory_that_builds_on_the_device_and_is_batched():
    alike_on_both(model=lambda device: lambda: normalised().to(device))


@pytest.mark.parametrize(("before", "after"), [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "scaffold", "strategy": "centered-clipping", "attack": "mimic", "server_momentum": 0.5},
        {"algorithm": "fedadam", "strategy": "momentum+clipped-clustering", "attack": "adaptive"},
        {"algorithm": "client-momentum", "strategy": "recommended", "model": f"{__name__}:normalised"},
    ],
    ids=lambda settings: settings["algorithm"],
)
def test_a_run_resumes_on_either_device(settings, before, after):
    def stop(record):
        if record["round"] == 3:
            raise InterruptedError

    settings = SMALL | settings | {"rounds": 4, "checkpoint_seconds": 0}
    with pytest.raises(InterruptedError):
        run_experiment(Config(**settings, device=before), Path("run"), on_round=stop)
    run_experiment(Config(**settings, device=after), Path("run"), resume=True)
    run_experiment(Config(**settings, device=before), Path("unbroken"))
    assert model_gap("run", "unbroken") <= (0 if before == after else 1e-3)

from pathlib import Path

import numpy as np
import pytest
import torch
from commands import model_gap
from safetensors.torch import load_file

from hedgerow.client.client import Client
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config, Training
from hedgerow.tasks import CIFAR10, MNIST, Samples, build_model
from hedgerow.training import precision


@pytest.mark.parametrize(
    ("dataset", "batching"), [(MNIST(), "auto"), (MNIST(), "vmap"), (MNIST(), "loop"), (CIFAR10(), "auto")]
)
def test_bfloat16_gives_the_float32_gradient_to_its_own_precision(dataset, batching):
    generator, size = torch.Generator().manual_seed(0), 128 if dataset.name == "mnist" else 4
    samples = Samples(
        torch.randint(256, (256, *dataset.input_shape), generator=generator).byte(), torch.zeros(256).long()
    )
    model, updates = build_model("reference", dataset, 0), []
    for name in ("float32", "bfloat16"):
        settings = Training(algorithm="fedsgd", batch_size=size, batching=batching, precision=name)
        client = Client(settings, dataset, model, samples, dict(enumerate(np.split(np.arange(256), 2))))
        updates.append(torch.empty(2, client.layout.size))
        client.train(client.layout.flatten(model.state_dict()), 1, 0.1, updates[-1])
    assert 1e-4 < (updates[0] - updates[1]).norm() / updates[0].norm() < 0.05


def test_a_run_in_bfloat16_learns_as_well_and_keeps_float32_weights(monkeypatch, caplog):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: False)
    settings = {"clients": 5, "byzantine": 1, "rounds": 30, "device": "cpu"}
    exact = run_experiment(Config(**settings), Path("exact")).summary
    assert "slower" not in caplog.text
    fast = run_experiment(Config(precision="bfloat16", **settings), Path("fast")).summary
    assert "will be slower" in caplog.text
    assert fast["accuracy"] == pytest.approx(exact["accuracy"], abs=0.02) and model_gap("exact", "fast") > 0
    weights = load_file("fast/model.safetensors")["1.weight"]
    assert weights.dtype == torch.float32 and not torch.equal(weights, weights.bfloat16().float())

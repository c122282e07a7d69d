"""Runs that advance together give what they give alone."""

import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from commands import model_gap
from pretend_cuda import pretend_cuda
from torch import nn

from hedgerow.engines.launch import run_experiment
from hedgerow.engines.together import run_together
from hedgerow.experiment.config import Config
from hedgerow.runs.records import read_metrics, read_summary
from hedgerow.server.stopping import Stopped
from hedgerow.study.sweep.workers import batches
from hedgerow.training.trainer import Trainer

SMALL = {"rounds": 4, "clients": 6, "byzantine": 2, "local_steps": 3, "partition": "dirichlet:alpha=0.5"}
CELLS = [
    {"strategy": "mean", "attack": "none"},
    {"strategy": "median", "attack": "none", "rounds": 3},
    {"strategy": "median", "attack": "sign-flip"},
    {"strategy": "mean", "attack": "sign-flip:from=3"},
    {"strategy": "geomed", "attack": "label-flip"},
    {"strategy": "mean", "attack": "label-flip"},
    {"strategy": "centered-clipping", "attack": "alie"},
    {"strategy": "trimmed-mean", "attack": "drift:knowledge=colluding"},
]


def with_dropout():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.ReLU(), nn.Dropout(0.3), nn.Linear(9, 10))


def with_batch_norm():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Linear(9, 10))


def configs(cells=CELLS, **settings):
    return {Path(f"cell-{k}"): Config(**SMALL | {"device": "cpu"} | settings | cell) for k, cell in enumerate(cells)}


def assert_as_alone(runs):
    for out, config in runs.items():
        alone = run_experiment(config, Path("alone", out)).directory
        assert model_gap(out, alone) < 1e-5
        for ours, theirs in zip(read_metrics(out), read_metrics(alone), strict=True):
            assert ours["train_loss"] == pytest.approx(theirs["train_loss"], abs=1e-4)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, train = [], Trainer.train_models
    monkeypatch.setattr(Trainer, "train_models", lambda *given: sizes.append(len(given[1])) or train(*given))
    return sizes


@pytest.mark.parametrize(
    "settings",
    [
        {"decay_after": [2], "optimiser": "sgd:momentum=0.5", "weight_decay": 0.1, "gradient_limit": 0.5},
        {"algorithm": "fedsgd", "weight_decay": 0.1, "clients_per_round": 5},
        {"batching": "vmap", "local_epochs": 1, "batch_size": 256, "class_weights": "balanced"},
        {"device": "cuda"},
    ],
)
def test_results_equal_those_of_separate_runs(settings, batch_sizes):
    with pretend_cuda() if "device" in settings and not torch.cuda.is_available() else nullcontext():
        run_together(runs := configs(model=f"{__name__}:with_dropout", **settings))
        assert max(batch_sizes) >= 5
        assert_as_alone(runs)


def test_each_model_meets_its_own_sign_flip_limit(batch_sizes):
    attacks = "sign-flip:limit=3", "sign-flip"
    cells = [{"strategy": rule, "attack": attack} for rule in ("mean", "median") for attack in attacks]
    run_together(runs := configs(cells, local_steps=10))
    assert 2 in batch_sizes
    assert_as_alone(runs)
    assert model_gap(Path("cell-0"), Path("cell-1")) > 1e-3


@pytest.mark.parametrize(
    "settings", [{"model": f"{__name__}:with_batch_norm"}, {"batching": "loop"}, {"batching": "sparse"}]
)
def test_a_model_that_cannot_share_a_batch_is_trained_run_by_run(settings, batch_sizes):
    run_together(runs := configs(CELLS[:2], **settings))
    assert not batch_sizes
    assert_as_alone(runs)


def test_runs_whose_clients_hold_other_rows_share_no_batch(batch_sizes):
    run_together(runs := configs([CELLS[0], CELLS[0] | {"partition": "iid"}]))
    assert not batch_sizes
    assert_as_alone(runs)


def test_a_stop_saves_every_run_and_they_resume_from_different_rounds(monkeypatch):
    runs, train = configs(CELLS[:3]), Trainer.train_models

    def stopping(cohort, weights, round_number, rate):
        if round_number == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return train(cohort, weights, round_number, rate)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Trainer, "train_models", stopping)
        run_together(dict(list(runs.items())[:2]))
    assert [(out / "checkpoint.safetensors").exists() and not read_summary(out) for out in runs] == [True, True, False]
    run_together(runs)
    assert_as_alone(runs)


def test_only_cells_that_train_alike_share_a_process():
    cells = [
        {},
        {"strategy": "krum"},
        {"seed": 1},
        {"attack": "alie"},
        {"algorithm": "scaffold"},
        {"plugins": ["a.py"]},
    ]
    named = {str(k): Config(**cell) for k, cell in enumerate([*cells, cells[-1]])}
    assert batches(named, 2) == [["0", "1"], ["3"], ["2"], ["4"], ["5"], ["6"]]
    assert batches(named, 1) == [[name] for name in named]


def test_a_sweep_reports_a_cell_that_fails_beside_others(hedgerow):
    Path("grid.toml").write_text(
        'rounds = 2\nclients = 8\nbyzantine = 2\n[grid]\nstrategy = ["mean", "bulyan", "median"]'
    )
    assert "2 finished, 0 failed, 1 where the rule cannot hold" in hedgerow("sweep grid.toml --together 3 --jobs 1")

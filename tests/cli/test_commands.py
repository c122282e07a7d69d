import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from commands import model_gap, records, summary

from hedgerow.attacks import ATTACKS
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import preset_names, read_source
from hedgerow.strategies import RULES
from hedgerow.tasks import DATASETS, Digits


def test_the_main_job_survives_what_breaks_the_mean(hedgerow):
    output = hedgerow("run --out robust")
    assert "of 5 attackers and" in output and "left" in output
    assert summary("robust")["accuracy"] >= 0.9 and summary("robust")["attackers_kept"] < 0.5
    assert [line["round"] for line in records("robust")] == list(range(1, 101))
    assert "diverged" in hedgerow("run --strategy mean --out plain")
    assert summary("plain")["accuracy"] < 0.3

    model, (inputs, labels) = Digits().model(), Digits().load("test")
    model.load_state_dict(safetensors.torch.load_file("robust/model.safetensors"))
    correct = model(Digits().prepare(inputs)).argmax(dim=1) == labels
    assert correct.double().mean().item() == summary("robust")["accuracy"]


def test_the_stored_settings_repeat_the_run(hedgerow):
    hedgerow("run --rounds 4 --seed 7 --strategy krum --attack alie:z=1 --set decay_after=[2] --out first")
    hedgerow("run first/config.toml --out second")
    assert model_gap("first", "second") == 0
    assert [line["learning_rate"] for line in records("second")] == [0.1, 0.1, 0.05, 0.05]


@pytest.mark.parametrize(("options", "f"), [("", 5), ("--attack none", 0), ("--byzantine 2", 2), ("--set f=3", 3)])
def test_f_defaults_to_the_number_of_attackers(hedgerow, options, f):
    hedgerow(f"run --rounds 1 --strategy krum --out run {options}")
    assert summary("run")["f"] == f


def test_own_model_with_batch_norm(hedgerow):
    Path("own_model.py").write_text(
        "from torch import nn\n"
        "def make(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Linear(32, 10))"
    )
    hedgerow(
        "run --set model=own_model:make --clients 22 --rounds 10 --attack noise:std=100 --strategy geomed --out run"
    )
    state = safetensors.torch.load_file("run/model.safetensors")
    assert summary("run")["accuracy"] > 0.8
    assert state["2.num_batches_tracked"].dtype == torch.int64 and (state["2.running_var"] > 0).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --strategy medain", "did you mean 'median'"),
        ("run --attack ipm:eps=1", "did you mean 'epsilon'"),
        ("run --dataset mnsit", "did you mean 'mnist'"),
        ("run --set round=3", "did you mean 'rounds'"),
        ("run paper-mnist-sgd", "did you mean 'paper-mnist-fedsgd'"),
        ("run missing.toml", "cannot read missing.toml"),
        ("run --rounds 0", "rounds = 0 is not valid"),
        ("run --set rounds=true", "rounds = True is not valid"),
        ("run --set learning_rate=nan", "finite"),
        ("run --set rounds", "expected KEY=VALUE"),
        ("run --engine rey", "did you mean 'ray'"),
        ("run --algorithm fedsdg", "did you mean 'fedsgd'"),
        ("run --clients 0", "needs partition = natural"),
        ("run --partition natural", "no natural clients"),
        ("run --dataset missing.csv", "cannot read missing.csv"),
        ("run --plugin missing.py", "missing.py"),
        ("run --algorithm pooled --strategy krum", "no rule or attack applies"),
        ("run --algorithm mocha", "needs partition = natural"),
        ("run --dataset celeba", "may not be redistributed"),
        ("data femnist --tf 0.8 --vf 0.2", "nothing to test on"),
        ("data digits --sf 0.5", "unknown digits parameter"),
        ("run --device cuda:99", "not available"),
        ("run --strategy krum --clients 12", "at least 13 clients"),
        ("run --byzantine 20", "leaves none"),
        ("run --clients 2000 --out run", "cannot be shared"),
        ("run --clients 2000 --out run --engine grpc", "cannot be shared"),
        ("run --dataset on-device:features=65536,hidden=1024 --clients 100000", "GB free"),
        ("run --set model=nowhere:make", "No module named"),
        pytest.param("run --out " + "x" * 300, "name too long", id="long name"),
        ("enroll --add 3", "nobody is enrolled"),
        ("run --resume", "--out"),
        ("server --address 0.0.0.0:9092", "--insecure"),
        ("server --address localhost:port", "not an address"),
        ("server --credentials nowhere", "cannot read nowhere"),
        ("client", "--id"),
        ("enroll --revoke 3", "nobody is enrolled"),
    ],
)
def test_mistakes_exit_2_with_the_cause_and_leave_nothing(hedgerow, line, message):
    output = hedgerow(line, status=2)
    assert message in output and output.count("\n") == 1
    assert not [path for path in Path().rglob("[!.]*") if path.is_file()]


def test_settings_files_as_people_save_them():
    Path("notepad.toml").write_bytes('\ufeffRounds = 3\r\nBatch-Size = "16"\r\n\r\nstrategy = " Krum "\r\n'.encode())
    assert Config.of(read_source("notepad.toml")) == Config(rounds=3, batch_size=16, strategy="krum")


def test_paper_schedules():
    for name, rounds in (("fedsgd", (2000, 2001, 5000, 5001)), ("fedavg", (200, 201, 500, 501))):
        for dataset in ("mnist", "cifar10"):
            config = Config.of(read_source(f"paper-{dataset}-{name}"))
            assert [config.rate(number) for number in rounds] == [0.1, 0.05, 0.05, 0.025]


def test_list_shows_everything(hedgerow):
    output = hedgerow("list")
    assert all(f"  {name} " in output for name in [*RULES, *ATTACKS, *DATASETS, *preset_names()])
    assert "tau=auto" in output and "mechanisms: mean, cosine similarity, clipping" in output


def test_help_imports_nothing_heavy():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hedgerow", "run", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    modules = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
    assert "typer" in modules and not modules & {"torch", "flwr", "numpy"}

"""Every engine gives the same model."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from commands import BIN, ROOT, free_port, model_gap, records, until

from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.server import pieces

SMALL = {"clients": 7, "byzantine": 2, "rounds": 6, "device": "cpu", "partition": "dirichlet:alpha=1"}
STAGES = {"plugins": str(ROOT / "tests/support/stage_plugins.py"), "stages": "jitter+bytes"}


def run(out, **settings):
    return run_experiment(Config.of(SMALL | settings), Path(out)).summary


@pytest.mark.parametrize(
    "settings",
    [
        {"attack": "alie", "strategy": "krum", "algorithm": "fedsgd", "server_momentum": 0.9},
        {"attack": "adaptive", "strategy": "clipped-clustering", "evaluation": "clients"},
        {"attack": "ipm:epsilon=3", "strategy": "centered-clipping", "knowledge": "colluding", "weighted": True},
        {"attack": "noise:mode=add", "strategy": "trimmed-mean"},
        {"attack": "label-flip", "strategy": "geomed"},
        {"attack": "optimal-alie", "strategy": "momentum+arc+nnm+geomed", "placement": "random"},
        {"attack": "fang:jitter=0.5", "strategy": "bucketing+centered-clipping:tau=auto,f=1"},
        {"attack": "blind-spot", "strategy": "five-debts", "placement": "random"},
        {"attack": "backdoor", "strategy": "fltrust"},
        {"attack": "sign-flip", "strategy": "validated:samples=300"},
    ],
    ids=lambda settings: settings["attack"],
)
def test_grpc_matches_local(settings, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 30_000)
    local, remote = run("local", **settings), run("grpc", engine="grpc", **settings)
    assert model_gap("local", "grpc") < 1e-5
    assert remote["accuracy"] == pytest.approx(local["accuracy"])
    assert remote["attackers_kept"] == local["attackers_kept"] and remote["dropped_replies"] == 0


def test_the_attack_and_its_knowledge_matter():
    for name in ("omniscient", "colluding"):
        run(name, attack="ipm", strategy="mean", knowledge=name)
    run("honest", attack="none", strategy="mean")
    assert min(model_gap("omniscient", "colluding"), model_gap("omniscient", "honest")) > 1e-3


@pytest.mark.parametrize("engine", ["local", "grpc"])
def test_a_rerun_is_identical_and_another_seed_is_not(engine):
    for out, seed in (("first", 1), ("second", 1), ("other", 2)):
        run(out, engine=engine, seed=seed, attack="alie", rounds=3)
    assert model_gap("first", "second") == 0
    assert model_gap("first", "other") > 1e-2


@pytest.mark.slow
def test_ray_matches_local(commands, flower_environment):
    settings = SMALL | STAGES | {"attack": "min-max:jitter=0.1", "strategy": "momentum+recommended"}
    script = (
        "from pathlib import Path; from hedgerow.server import pieces; pieces.PIECE_BYTES = 40_000;"
        "from hedgerow.engines.launch import run_experiment; from hedgerow.experiment.config import Config;"
        f"run_experiment(Config.of({settings | {'engine': 'ray'}}), Path('ray-run'))"
    )
    remote = commands.start(sys.executable, "-c", script, env=flower_environment)
    run("local", **settings)
    remote.ends_with(0)
    assert model_gap("local", "ray-run") < 1e-5


def start_superlink(commands, environment, *options):
    port = free_port()
    link = commands.start(BIN / "flower-superlink", "--insecure", "--port", port, *options, env=environment)
    Path("flwr").mkdir(exist_ok=True)
    Path("flwr/config.toml").write_text(f'[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    until(lambda: "Uvicorn running" in link.output or link.poll() is not None)
    return port


def flwr_run(commands, environment, settings, *options):
    Path("app").mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "app")
    config = " ".join(f"{key}={json.dumps(value)}" for key, value in (settings | {"out": f"{Path.cwd()}/run"}).items())
    command = commands.start(
        BIN / "flwr", "run", "app", "test", "--stream", "--run-config", config, *options, env=environment
    )
    assert "final accuracy" in command.ends_with(0, seconds=600)
    run("local", **settings)
    assert model_gap("local", "run") < 1e-5
    assert not any(line["dropped"] for line in records("run"))


@pytest.mark.slow
def test_flwr_run_in_simulation(commands, flower_environment):
    start_superlink(commands, flower_environment, "--simulation")
    settings = SMALL | STAGES | {"attack": "alie"}
    flwr_run(commands, flower_environment, settings, "--federation-config", "num-supernodes=7")


@pytest.mark.slow
def test_flwr_run_on_a_superlink_with_supernodes(commands, flower_environment):
    port = start_superlink(commands, flower_environment)
    for client in range(3):
        role = f"partition-id={client}" + ' attack="ipm:epsilon=1"' * (client == 0)
        options = ["--superlink", f"127.0.0.1:{port}", "--port", free_port(), "--node-config", role]
        commands.start(BIN / "flower-supernode", "--insecure", *options, env=flower_environment)
    settings = SMALL | {"clients": 3, "byzantine": 1, "rounds": 2, "attack": "ipm:epsilon=1", "strategy": "mean"}
    flwr_run(commands, flower_environment, settings)

"""Damaged models, full disks, file systems without locks, and files that are somebody else's."""

import errno
import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_iris
from torch import nn

import hedgerow as api
from hedgerow.cli import app
from hedgerow.common.locking import exclusive, is_held
from hedgerow.runs.model_file import model_content

QUICK = {"dataset": "iris.csv", "clients": 3, "attack": "none", "strategy": "mean", "rounds": 3}
MODEL = Path("run/model.safetensors")


@pytest.fixture
def iris():
    load_iris(as_frame=True).frame.to_csv("iris.csv", index=False)


@pytest.fixture
def run(iris):
    return api.run(out="run", checkpoint_seconds=0, **QUICK)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def drop_checksum():
    """As release 0.2.0 wrote the file."""
    save_file({key: tensor.clone() for key, tensor in load_file(MODEL).items()}, MODEL, {"format_version": "1"})


DAMAGE = {
    "zeroed end": lambda whole: whole[:-40] + bytes(40),
    "one bit": lambda whole: whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:],
    "cut short": lambda whole: whole[:-4],
    "empty": lambda whole: b"",
}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_nothing_uses_a_damaged_model(run, hedgerow, damage, released):
    before = run.predict("iris.csv")
    if released:
        drop_checksum()
    MODEL.write_bytes(DAMAGE[damage](MODEL.read_bytes()))
    for command in ("predict run iris.csv", "export run"):
        assert "model.safetensors is damaged" in hedgerow(command, status=2)
    with pytest.raises(api.InputError, match="is damaged"):
        run.state_dict()
    for source in ("run", MODEL):
        with pytest.raises(api.InputError, match=r"is damaged|not a whole"):
            api.run(start_from=source, **QUICK)
    MODEL.unlink()
    assert api.run(out="run", resume=True).predict("iris.csv").equals(before)


def test_a_copied_model_carries_its_checksum(run):
    Path("copy.safetensors").write_bytes(DAMAGE["one bit"](MODEL.read_bytes()))
    with pytest.raises(api.InputError, match="checksum does not match"):
        api.run(start_from="copy.safetensors", **QUICK)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_whole_model_without_a_checksum_is_used(iris, dtype):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)).to(dtype)
    model[0].bias.requires_grad_(False)
    run = api.run(out="run", model=model, **QUICK)
    before = run.predict("iris.csv")
    drop_checksum()
    assert run.predict("iris.csv").equals(before)


def test_equal_models_are_equal_files():
    assert len({model_content({"weight": torch.ones(3)}) for _ in range(40)}) == 1


@contextmanager
def files_of_at_most(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", [100, 50_000])
@pytest.mark.parametrize(
    "command",
    [
        "rollback run --to 0",
        "rollback run --to 2",
        "rollback run --to 2 --out copy",
        "run --resume --out run --rounds 4",
    ],
)
def test_a_full_disk_gets_one_sentence_and_changes_nothing(run, hedgerow, command, size):
    Path("run/notes.txt").write_bytes(bytes(60_000))
    before = contents("run")
    with files_of_at_most(size):
        message = hedgerow(command, status=1).splitlines()[-1]
    assert message.startswith("hedgerow: cannot write ") and message.endswith(": File too large")
    assert "partial" not in message and "[" not in message
    after = contents("run") | {path: before[path] for path in map(Path, ("run/.heartbeat.json", "run/events.jsonl"))}
    assert after == before and not list(Path("copy").glob("[!.]*"))
    hedgerow(command)


@pytest.fixture
def no_flock(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)


def test_a_run_works_without_flock(no_flock, run, hedgerow):
    assert "Finished" in hedgerow("status run")
    hedgerow("rollback run --to 1")
    assert "Stopped" in hedgerow("status run")
    with exclusive(Path("run")):
        assert "Running" in hedgerow("status run")
        assert "in use" in hedgerow("run --resume --out run", status=2)
    hedgerow("run --resume --out run")


def test_a_mark_that_outlives_its_process(no_flock, run, hedgerow):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as gone:
        pass
    Path("run/.lock").write_text(f"{gone.pid}\n{socket.gethostname()}\n")
    assert not is_held(Path("run"))
    Path("run/.lock").write_text(f"{os.getpid()}\nanother-host\n")
    assert is_held(Path("run"))
    assert "delete run/.lock" in hedgerow("rollback run --to 1", status=2)
    Path("run/.lock").unlink()
    hedgerow("rollback run --to 1")


@pytest.mark.parametrize("name", ["index.html", "paper/paper.tex"])
def test_a_report_replaces_only_a_report(run, hedgerow, name):
    (own := Path("site", name)).parent.mkdir(parents=True)
    own.write_text("mine")
    assert f"would replace {own}" in hedgerow("report run --out site", status=2)
    assert contents("site") == {own: b"mine"}


def test_a_folder_with_the_users_own_settings_is_not_a_run(hedgerow):
    Path("config.toml").write_text("rounds = 1  # mine")
    assert "holds other files" in hedgerow("run config.toml --out . --resume", status=2)
    assert Path("config.toml").read_text().endswith("# mine")


def test_help_has_no_escapes(hedgerow):
    helps = [hedgerow(f"{name} --help") for name in ["", *typer.main.get_command(app).commands]]
    assert "[required]" in "".join(helps) and "\\" not in "".join(helps)

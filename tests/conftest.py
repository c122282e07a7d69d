import os
import shlex
import sys
import tempfile

import pytest
from commands import BIN, Commands

import hedgerow as _  # noqa: F401  (switches off telemetry before any test imports Flower)

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Tests run side by side, and idle threads would spin against each other.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEDGEROW_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("HEDGEROW_STATE", str(tmp_path / "state"))


@pytest.fixture
def hedgerow(capsys, monkeypatch):
    """The command, in this process."""
    from hedgerow.cli import main

    def call(line, status=0):
        monkeypatch.setattr(sys, "argv", ["hedgerow", *shlex.split(line)])
        with pytest.raises(SystemExit) as ending:
            main()
        output = capsys.readouterr()
        assert ending.value.code == status, output
        return output.out + output.err

    return call


@pytest.fixture(params=["compiled", "pytorch"])
def backend(request, monkeypatch):
    """Both implementations of the passes over the matrix."""
    monkeypatch.setattr("hedgerow.numerics.columns.COMPILE_FROM", 0 if request.param == "compiled" else 10**18)


@pytest.fixture
def commands(tmp_path):
    started = Commands(tmp_path)
    yield started
    started.end_all()


@pytest.fixture
def flower_environment(tmp_path):
    pytest.importorskip("ray")
    # Without this file Ray would ask cloud metadata addresses where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    # `ray start` leaves its address in this folder for later runs to join. tmp_path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as ray_folder:
        homes = {"HOME": str(tmp_path), "FLWR_HOME": str(tmp_path / "flwr"), "RAY_TMPDIR": ray_folder}
        yield os.environ | homes | {"PATH": path}

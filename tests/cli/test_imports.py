"""A command imports only what it uses."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import free_port

import hedgerow
from hedgerow.cli import catalogue

HEAVY = {"torch", "torch._dynamo", "numpy", "pandas", "scipy", "sklearn", "PIL", "matplotlib", "numba", "flwr", "ray"}
_SCRIPT = """
import atexit, pathlib, sys
atexit.register(lambda: pathlib.Path("modules").write_text(" ".join(name for name, m in sys.modules.items() if m)))
from hedgerow.cli import main
main()
"""


def imported_by(line, prelude=""):
    done = subprocess.run([sys.executable, "-c", prelude + _SCRIPT, *line.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(Path("modules").read_text().split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("imports"), np.random.default_rng(0).normal(size=(100, 2))
    (folder / "t.csv").write_text("a,b,label\n" + "".join(f"{a},{b},{int(a > 0)}\n" for a, b in numbers))
    hedgerow.run(dataset=str(folder / "t.csv"), rounds=1, clients=4, attack="none", out=folder / "run")
    return folder


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("--help", ""),
        ("status {}/run", "numpy"),
        ("schema {}/t.csv", "numpy pandas"),
        ("report {}/run --out report", "numpy matplotlib PIL"),
        pytest.param("predict {0}/run {0}/t.csv", "numpy pandas torch", marks=pytest.mark.slow),
        pytest.param("export {}/run", "numpy pandas torch", marks=pytest.mark.slow),
    ],
)
def test_a_command_imports_only_what_it_uses(line, allowed, folder):
    assert imported_by(line.format(folder)) & HEAVY <= set(allowed.split())


def test_list_is_kept_until_the_package_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    catalogue.list_everything()
    assert "krum" in (listed := capsys.readouterr().out)
    assert not imported_by("list") & HEAVY

    (source := tmp_path / "rule.py").touch()
    monkeypatch.setattr(catalogue, "_PACKAGE", tmp_path)
    catalogue.list_everything()
    monkeypatch.setattr(catalogue, "_print_catalogue", lambda: print("anew"))
    catalogue.list_everything()
    os.utime(source, (0, 0))
    catalogue.list_everything()
    assert capsys.readouterr().out == 2 * listed + "anew\n"


@pytest.mark.slow
def test_a_sweep_of_one_cell_starts_no_helper_to_import_everything_again():
    Path("cell.toml").write_text('dataset = "digits"\nrounds = 1\n')
    assert "multiprocessing.popen_forkserver" not in imported_by("sweep cell.toml --out sweep")


@pytest.mark.slow
def test_a_client_trains_without_the_packages_that_its_data_does_not_need(commands):
    address = f"127.0.0.1:{free_port()}"
    server = commands.hedgerow(f"server --address {address} --dataset digits --clients 1 --rounds 2 --out run")
    absent = "import sys; sys.modules.update(dict.fromkeys(['sklearn', 'scipy', 'pandas', 'PIL', 'cloudpickle']))"
    assert "torch" in imported_by(f"client --server {address} --id 0", absent)
    server.ends_with(0)

"""A sweep that Hedgerow 0.1.0 stored, with a finished cell, a killed one and one that cannot hold."""

import shutil
from pathlib import Path

import pytest
from commands import model_gap

from hedgerow import __version__, load
from hedgerow.engines.launch import run_experiment
from hedgerow.strategies import RULES
from hedgerow.study.report.results import read_results

OUT = Path("swept")


@pytest.fixture(autouse=True)
def _stored(monkeypatch):
    monkeypatch.delenv("KILL", raising=False)
    shutil.copytree(Path(__file__).with_name("sweep-0.1.0"), ".", dirs_exist_ok=True)
    yield
    RULES.pop("halved", None)


def test_it_reports(hedgerow):
    hedgerow("report swept")
    page = (OUT / "report/index.html").read_text()
    assert all(text in page for text in ("1 of 3 runs finished", "48.89", "cannot hold", "status -9"))


def test_it_resumes_in_the_same_cells_and_says_what_it_cannot_check(hedgerow):
    finished, killed, _ = read_results(OUT)[1]
    stored = {path: path.read_bytes() for path in finished.path.iterdir()}
    output = hedgerow("sweep grid.toml --out swept")
    assert "3 cells, 2 still to run" in output and "2 finished, 0 failed" in output
    assert "stored by Hedgerow 0.1.0" in output and "no record of their code" in output
    assert {path: path.read_bytes() for path in finished.path.iterdir()} == stored
    stages = [(s["first_round"], s["hedgerow"], s["code"] and list(s["code"])) for s in load(killed.path).provenance]
    assert stages == [(1, "0.1.0", None), (3, __version__, ["halved.py"])]
    assert model_gap(killed.path, run_experiment(killed.config, Path("unbroken")).directory) < 1e-5

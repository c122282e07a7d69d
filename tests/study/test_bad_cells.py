"""A sweep and its report outlive bad cells, and keep different code apart."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.strategies import RULES
from hedgerow.study.report.results import read_results
from hedgerow.study.sweep.grid import read_sweep
from hedgerow.study.sweep.manifest import add_to_manifest, cell_path

OUT = Path("sweep")
PLUGIN = """
import os
from pathlib import Path
import numpy as np
from hedgerow.strategies import RULES, Aggregate, Rule

@RULES.register("mine")
class Mine(Rule):
    fate: str = ""

    def reduce(self, updates):
        if self.fate == "raise":
            raise KeyError("my own fault")
        if self.fate == "kill":
            os.kill(os.getpid(), 9)
        if self.fate == "exit":
            os._exit(0)
        if self.fate == "edit":
            Path(__file__).write_text(Path(__file__).read_text() + "#")
        return Aggregate(1 * updates.mean(0), np.full(len(updates), 1 / len(updates)))
"""


@pytest.fixture(autouse=True)
def _plugin():
    Path("mine.py").write_text(PLUGIN)
    yield
    RULES.pop("mine", None)


def grid(text):
    Path("grid.toml").write_text(f"rounds = 5\nclients = 4\nattack = 'none'\nplugins = ['mine.py']\n{text}")
    return "sweep grid.toml --out sweep --jobs 1"


def table(name):
    (path,) = (OUT / "report").glob(f"*-{name}.csv")
    return list(csv.reader(path.read_text().splitlines()))[1:]


def test_each_kind_of_bad_cell_is_listed_with_its_cause(hedgerow):
    command = grid("""
    figures = ["partition"]
    [[grid]]
    attack = "noise"
    byzantine = 1000000000000
    [[grid]]
    strategy = ["mine:fate=raise", "mine:fate=kill", "mine:fate=exit", "geomed:iterations=-1", "mine"]
    [[grid]]
    batch_size = [0, 8]
    [[grid]]
    plugins = ["missing.py"]
    """)
    causes = [
        "leaves none",
        "my own fault",
        "was killed",
        "ended before",
        "iterations=-1",
        "missing.py",
        "batch_size = 0",
    ]
    output = hedgerow(command, status=1)
    assert "2 finished, 7 failed" in output and all(cause in output for cause in causes)
    assert "Traceback" not in output and any("Traceback" in path.read_text() for path in OUT.glob("failures/*"))
    hedgerow("report sweep")
    assert all(cause in row[1] for cause, row in zip(causes, table("failures"), strict=True))
    assert "2 of 9 runs finished" in (OUT / "report/index.html").read_text()


def test_a_fault_in_every_cell_stops_the_sweep_at_once(hedgerow):
    assert "batch_size = 0" in hedgerow(grid("batch_size = 0\nseed = [0, 1]"), status=2)
    assert "iterations" in hedgerow(grid("strategy = 'geomed:iterations=-1'\nseed = [0, 1]"), status=2)
    assert not OUT.exists()


def test_filters_reach_invalid_cells():
    grid("batch_size = [0, 8]")
    assert not read_sweep("grid.toml", filters=["batch_size=8"]).invalid
    with pytest.raises(InputError, match="batch_size = 0"):
        read_sweep("grid.toml", filters=["batch_size=0"])


def test_damaged_cells_block_nothing_and_are_left_as_they_are(hedgerow):
    damage = [
        ("summary.json", b'{"format_ver'),
        ("summary.json", b'{"format_version": 1}'),
        ("summary.json", b'{"format_version": 99}'),
        ("metrics.jsonl", b'{"round": "x"}\n'),
        ("metrics.jsonl", b"\xff\x00\n"),
        ("config.toml", b"rounds = ["),
        ("provenance.json", b"[" * 10**5),
    ]
    command = grid(f"seed = {list(range(len(damage) + 2))}")
    sweep = read_sweep("grid.toml")
    OUT.mkdir()
    add_to_manifest(OUT, sweep)
    *runs, blocked, _ = (cell_path(OUT, name) for name in sweep.cells)
    run_experiment(next(iter(sweep.cells.values())), Path("whole"))
    for run, (name, content) in zip(runs, damage, strict=True):
        shutil.copytree("whole", run)
        (run / "config.toml").write_text(
            Path("whole/config.toml").read_text().replace("seed = 0", f"seed = {runs.index(run)}")
        )
        (run / name).write_bytes(content)
    blocked.write_text("a file where the folder should be")
    assert "4 failed" in hedgerow(command, status=1)
    assert all((run / name).read_bytes() == content for run, (name, content) in zip(runs, damage, strict=True))
    manifest = json.loads((OUT / "sweep.json").read_text())
    manifest["cells"]["edited"] = {"rounds": -1}
    (OUT / "sweep.json").write_text(json.dumps(manifest))
    hedgerow("report sweep")
    assert [row[0] for row in table("failures")] == [*(run.name for run in runs), blocked.name, "edited"]
    assert read_results(OUT)[1][-1].state == "finished"


def test_an_edited_plugin_stops_a_sweep_until_the_user_chooses(hedgerow):
    command = grid("strategy = 'mine'\nseed = [0, 1]")
    hedgerow(f"{command} --only seed=0")
    Path("mine.py").write_text(PLUGIN.replace("1 * updates", "0 * updates"))
    for options in ("", "--only seed=1", "--dry-run"):
        assert "changed (mine.py)" in hedgerow(f"{command} {options}", status=2)

    assert "changed" in hedgerow(f"{command} --set on_code_change=continue")
    assert "mix different code: mine.py changed" in hedgerow("report sweep")
    assert "mix different code" in (OUT / "report/index.html").read_text()
    assert [row[0] for row in table("code")] == ["Hedgerow", "mine.py", "mine.py"]
    old = read_results(OUT)[1][0]

    assert "1 still to run" in hedgerow(f"{command} --set on_code_change=restart")
    assert all(result.percent < 30 < old.percent for result in read_results(OUT)[1])
    assert json.loads((old.path / "superseded/1/summary.json").read_text()) == old.summary
    assert "changed" not in hedgerow(command) + hedgerow("report sweep")


def test_an_edit_while_a_sweep_runs_stops_it(hedgerow):
    output = hedgerow(grid("strategy = ['mine:fate=edit', 'mine', 'mean']"), status=1)
    assert "changed (mine.py) while the sweep ran" in output
    assert read_results(OUT)[1][2].state == "not run"

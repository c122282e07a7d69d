"""A run knows which code made it, and never goes on silently under other code."""

import hashlib
import importlib
import json
import sys
import types
from pathlib import Path

import pytest
from commands import model_gap

import hedgerow
from hedgerow import __version__
from hedgerow.common.errors import InputError
from hedgerow.common.user_code import load_installed_plugins, load_plugins
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.runs.user_code_hashes import hashes_of
from hedgerow.strategies import RULES

RUN = Path("run")
SMALL = {"rounds": 4, "clients": 3, "attack": "none", "checkpoint_seconds": 0}
RULE = """
import numpy as np
from hedgerow.strategies import RULES, Aggregate, Rule

@RULES.register("mine")
class Mine(Rule):
    def reduce(self, updates):
        return Aggregate(1 * updates.mean(0), np.full(len(updates), 1 / len(updates)))
"""
NETWORK = "from torch import nn\n\ndef make():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.ReLU())\n"


@pytest.fixture(autouse=True)
def _forget_user_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    RULES.pop("mine", None)
    forget(tmp_path)


def forget(folder):
    """As a new process would have."""
    for name, module in list(sys.modules.items()):
        if str(folder) in str(vars(module).get("__file__") or vars(module).get("__path__")):
            del sys.modules[name]
    importlib.invalidate_caches()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def edit(name, old, new):
    assert old in Path(name).read_text()
    write(name, Path(name).read_text().replace(old, new))


def sha(name):
    return hashlib.sha256(Path(name).read_bytes()).hexdigest()


def files():
    return {path: path.read_bytes() for path in RUN.rglob("[!.]*") if path.is_file()}


def interrupted(**settings):
    """A run with two of its rounds saved."""

    def stop(record):
        if record["round"] == 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run_experiment(Config.of(SMALL | settings), RUN, on_round=stop)


@pytest.fixture
def edited_plugin():
    write("mine.py", RULE)
    interrupted(plugins=["mine.py"], strategy="mine")
    before = sha("mine.py")
    edit("mine.py", "1 * updates", "0 * updates")
    return before


def test_a_resume_under_an_edited_plugin_is_refused_and_loses_nothing(edited_plugin):
    stored = files()
    with pytest.raises(InputError, match=r"changed \(mine.py\).*on_code_change=restart"):
        hedgerow.run(out=RUN, resume=True)
    assert files() == stored
    edit("mine.py", "0 * updates", "1 * updates")
    (stage,) = hedgerow.run(out=RUN, resume=True).provenance
    assert stage["code"] == {"mine.py": edited_plugin} and stage["hedgerow"] == __version__
    assert model_gap(RUN, hedgerow.run(**SMALL, strategy="mean").directory) < 1e-6


def test_continuing_records_where_the_code_changed_and_covers_no_later_change(edited_plugin, caplog):
    stages = hedgerow.run(out=RUN, resume=True, on_code_change="continue").provenance
    assert [(s["first_round"], s["code"]["mine.py"]) for s in stages] == [(1, edited_plugin), (3, sha("mine.py"))]
    assert "changed" in caplog.text
    # The edited rule really ran: it moves nothing.
    assert model_gap(RUN, hedgerow.run(**SMALL | {"rounds": 2}, strategy="mean").directory) < 1e-6
    edit("mine.py", "0 * updates", "2 * updates")
    with pytest.raises(InputError, match="changed"):
        hedgerow.run(out=RUN, resume=True)


def test_restarting_keeps_the_old_results_beside_the_new(edited_plugin):
    stored = files()
    run = hedgerow.run(out=RUN, resume=True, on_code_change="restart")
    assert [stage["code"] for stage in run.provenance] == [{"mine.py": sha("mine.py")}]
    assert run.history["round"].tolist() == [1, 2, 3, 4] and run.accuracy < 0.3
    assert {RUN / path.name: path.read_bytes() for path in (RUN / "superseded/1").iterdir()} == stored


def test_a_run_with_nothing_saved_may_start_again_under_mended_code():
    write("mine.py", RULE.replace("1 * updates", "1 / 0 * updates"))
    with pytest.raises(Exception, match="division"):
        hedgerow.run(**SMALL, plugins=["mine.py"], strategy="mine", out=RUN)
    write("mine.py", RULE)
    assert len(hedgerow.run(out=RUN, resume=True).provenance) == 1


def test_two_plugins_with_one_name_each_run_their_own_code():
    write("a.py", RULE)
    write("b.py", RULE.replace("1 * updates", "0 * updates"))
    runs = [hedgerow.run(**SMALL, strategy="mine", plugins=[name]).directory for name in ("a.py", "b.py", "a.py")]
    assert model_gap(runs[0], runs[2]) == 0 < model_gap(runs[0], runs[1])


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "project.entry:make"},
        {"model": "project.entry.make"},
        {"dataset": "torch:factory=project.entry:make"},
        {"plugins": ["project.entry"]},
    ],
)
def test_the_users_own_imports_are_followed_and_libraries_are_not(settings, tmp_path):
    own = {
        "project/__init__.py": "",
        "project/entry.py": "import os, torch\nfrom . import near\ndef make():\n    import spaced.inner.late",
        "project/near.py": "from far import WIDTH\ntry:\n    import missing_module\nexcept ImportError:\n    pass",
        "far.py": "WIDTH = 3\nimport project",
        "spaced/inner/late.py": "x = 1",
    }
    for name, text in (own | {"project/unused.py": "", "unused.py": ""}).items():
        write(name, text)
    expected = {name: sha(name) for name in own}
    assert hashes_of(Config.of(settings)) == expected and "project" not in sys.modules
    importlib.import_module("project.entry").make()
    assert hashes_of(Config.of(settings)) == expected


def test_an_edit_to_a_module_that_the_model_imports_stops_a_resume(tmp_path):
    write("layers.py", NETWORK)
    write("network.py", "from layers import make")
    interrupted(model="network:make")
    edit("layers.py", "ReLU", "Tanh")
    forget(tmp_path)
    with pytest.raises(InputError, match=r"changed \(layers.py\)"):
        hedgerow.run(out=RUN, resume=True)


def test_the_hash_is_of_the_module_that_is_loaded(caplog):
    write("network.py", NETWORK)
    first, loaded = hedgerow.run(**SMALL, model="network:make"), sha("network.py")
    edit("network.py", "ReLU", "Tanh")
    second = hedgerow.run(**SMALL, model="network:make")
    assert second.provenance[0]["code"] == {"network.py": loaded} and model_gap(first.directory, second.directory) == 0
    assert "network.py changed after Python loaded it" in caplog.text
    with pytest.raises(InputError, match="clients would run other code"):
        hedgerow.run(**SMALL, model="network:make", engine="grpc")
    importlib.reload(sys.modules["network"])
    assert hedgerow.run(**SMALL, model="network:make").provenance[0]["code"] == {"network.py": sha("network.py")}


def test_a_module_edited_before_hedgerow_met_it_does_not_get_the_files_hash(monkeypatch, tmp_path):
    write("network.py", NETWORK)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("network")
    edit("network.py", "ReLU", "Tanh")
    assert hashes_of(Config(model="network:make"))["network.py"] != sha("network.py")


def test_an_installed_plugin_is_hashed_whole(monkeypatch, commands):
    write("site-packages/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1")
    write("site-packages/mine-1.dist-info/entry_points.txt", "[hedgerow.plugins]\nmine = packaged.rules")
    for name, text in {"__init__": "", "rules": RULE, "other": "x = 1"}.items():
        write(f"site-packages/packaged/{name}.py", text)
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    monkeypatch.setenv("PYTHONPATH", "site-packages")
    load_installed_plugins.cache_clear()
    assert list(hedgerow.run(**SMALL, strategy="nnm+mine", out=RUN).provenance[0]["code"]) == ["package packaged"]
    assert hashes_of(Config(strategy="median")) == {}
    edit("site-packages/packaged/other.py", "1", "2")
    assert "changed (package packaged)" in commands.hedgerow("run --resume --out run").ends_with(2)


CELL = (
    "SCALE, calls, unrelated = 1, 0, 5\n"
    "SHIFT, seen = {'by': [0]}, []\n"
    "def count():\n    global calls\n    calls += 1\n    seen.append(calls)\n"
    "def scaled(x, power=1):\n    count()\n    return SCALE * x**power + SHIFT['by'][0]\n"
    + RULE.replace("1 * updates.mean(0)", "scaled(updates.mean(0))").replace("(Rule):", "(Rule):\n    size: int = 7")
)


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("= 1, 0, 5", "= 2, 0, 5", True),
        ("SCALE * x", "SCALE + x", True),
        ("power=1", "power=3", True),
        ("mean(0)", "sum(0)", True),
        ("int = 7", "int = 8", True),
        ("{'by': [0]}", "{'by': [1]}", True),
        ("}, []", "}, [1, 2]", False),
        ("= 1, 0, 5", "= 1, 9, 6", False),
        ("import numpy", "\n\n# A remark.\nprint()\nimport numpy", False),
    ],
)
def test_a_class_in_a_notebook_is_hashed_with_what_it_uses(old, new, matters, monkeypatch):
    def hashes(cell):
        monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
        exec(cell, vars(notebook))
        return hashes_of(Config(strategy="mine"))

    assert old in CELL and list(before := hashes(CELL)) == ["the strategy mine"]
    assert (hashes(CELL.replace(old, new)) != before) == matters


@pytest.mark.slow
def test_a_script_resumes_in_a_new_process_until_its_own_model_changes(commands):
    script = f"""{CELL}
import hedgerow
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) if "a" in {{"a", "b", "c"}} else None

hedgerow.run(**{SMALL}, strategy="mine", model=Net(64, 10), out="run", resume=True)
print("resumed")
Net.forward = lambda self, x: nn.Linear.forward(self, x.flatten(1)).tanh()
try:
    hedgerow.run(model=Net(64, 10), out="run", resume=True)
except hedgerow.InputError as error:
    print(error)
"""
    for heading in ("", "# Second time.\n"):
        write("script.py", heading + script)
        output = commands.start(sys.executable, "script.py").ends_with(0)
        assert "resumed" in output and "changed (the model)" in output


def test_another_network_of_the_same_size_is_a_change():
    from torch import nn

    def network(last):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), last)

    hedgerow.run(**SMALL, model=network(nn.ReLU()), out=RUN)
    hedgerow.run(model=network(nn.ReLU()), out=RUN, resume=True)
    with pytest.raises(InputError, match="changed"):
        hedgerow.run(model=network(nn.Tanh()), out=RUN, resume=True)


def test_another_hedgerow_is_announced_and_recorded(caplog):
    interrupted()
    edit(RUN / "provenance.json", f'"hedgerow": "{__version__}"', '"hedgerow": "0.1.9"')
    stages = hedgerow.run(out=RUN, resume=True).provenance
    assert [(stage["first_round"], stage["hedgerow"]) for stage in stages] == [(1, "0.1.9"), (3, __version__)]
    assert "stored by Hedgerow 0.1.9" in caplog.text


@pytest.mark.parametrize("stages", [[], 3, [{"code": 1}]])
def test_a_damaged_record_is_not_taken_for_unchanged_code(stages):
    interrupted()
    write(RUN / "provenance.json", json.dumps({"format_version": 1, "stages": stages}))
    with pytest.raises(InputError, match=r"provenance\.json is damaged"):
        hedgerow.run(out=RUN, resume=True)


def test_an_unchanged_plugin_runs_once():
    write("once.py", "with open('count', 'a') as file:\n    file.write('x')")
    load_plugins(["once.py"])
    load_plugins(["once.py"])
    assert Path("count").read_text() == "x"

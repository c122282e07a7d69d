"""`hedgerow.run`, `sweep` and `audit` with classes and instances."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hedgerow
from hedgerow import HedgerowError, InputError
from hedgerow.aggregation.stages import STAGES
from hedgerow.algorithms import ALGORITHMS
from hedgerow.attacks import ATTACKS
from hedgerow.strategies import RULES

SMALL = {"rounds": 2, "clients": 6, "byzantine": 1, "threads": 1}
# It has no guard for `__main__`, and a notebook's cells have no file either.
SCRIPT = """
import torch, hedgerow, maker
from hedgerow.strategies import RULES, Rule

def middle(updates):
    return torch.quantile(updates, {level}, dim=0)

class Quantile(Rule):
    scale: float = 1.0
    def reduce(self, updates):
        return self.scale * middle(updates), self._even(len(updates))
    def _even(self, count):
        return torch.full((count,), 1 / count)

@RULES.register("halved")
class Other(Quantile):
    scale: float = 0.5

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)
    def forward(self, inputs):
        return self.layer(inputs.flatten(1))

print("started")
small = dict(rounds=2, clients=6, byzantine=1, threads=1, model=Net)
rules = [Quantile, Quantile(scale=0.5), "halved", maker.scaled(0.1)]
runs = hedgerow.sweep(strategy=rules, out="sweep", jobs=2, on_code_change="{policy}", **small)
assert list(runs.strategy) == ["quantile", "quantile:scale=0.5", "halved", "scaled"]
assert set(runs.state) == {{"finished"}}
assert runs.loss[0] == hedgerow.run(strategy=Quantile, **small).summary["loss"] != runs.loss[1] == runs.loss[2]
print(runs.loss[0])
"""
MAKER = """
from hedgerow.strategies import RULES

def scaled(factor):
    class Scaled(RULES["median"]):
        def reduce(self, updates):
            return super().reduce(factor * updates)
    return Scaled
"""


@pytest.fixture(autouse=True)
def registries():
    before = [(registry, dict(registry)) for registry in (RULES, ATTACKS, ALGORITHMS, STAGES)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


CELL = """
import torch
from hedgerow.aggregation.stages import Stage
from hedgerow.strategies import Rule

class Plain(Rule):
    def reduce(self, updates):
        return updates.mean(dim=0), torch.full((len(updates),), 1 / len(updates))

class Median(Plain):  # It has the name of a built-in rule, and does something else.
    mask: tuple[int, ...] = ()
    def reduce(self, updates):
        return super().reduce(0 * updates)

class Broken(Rule):
    def reduce(self, updates):
        raise KeyError("my own slip")

class Mute(Stage):
    def on_update(self, update, context):
        update.zero_()
"""
exec(CELL, notebook := {"__name__": "__main__"})
Plain, Median, Broken, Mute = (notebook[name] for name in ("Plain", "Median", "Broken", "Mute"))


def script(*command, level=0.5, policy="stop"):
    Path("script.py").write_text(text := SCRIPT.format(level=level, policy=policy))
    return subprocess.run([sys.executable, *(command or ["-c", text])], capture_output=True, text=True)


@pytest.mark.slow
def test_classes_from_a_script_or_a_notebook_reach_the_workers_and_their_changes_are_seen():
    Path("maker.py").write_text(MAKER)
    first = script("script.py")
    assert first.returncode == 0 and first.stdout.count("started") == 1, first.stderr
    next(Path("sweep/cells").glob("*/summary.json")).unlink()
    assert script().stdout == first.stdout
    assert "the code has changed (the strategy halved, the strategy quantile)" in script(level=0.4).stderr
    again = script(level=0.4, policy="restart")
    assert again.returncode == 0 and again.stdout != first.stdout, again.stderr


def test_classes_and_instances_of_ours_become_their_specs():
    given = {"attack": ATTACKS["ipm"](epsilon=7), "algorithm": ALGORITHMS["fedprox"]}
    config = hedgerow.run(strategy=(RULES["nnm"], hedgerow.strategies.Krum), **given, **SMALL).config
    assert (config.strategy, config.attack, config.algorithm) == ("nnm+krum", "ipm:epsilon=7.0", "fedprox")
    chain = hedgerow.make_rule("nnm+krum", f=1)
    assert hedgerow.run(strategy=chain, **SMALL).config.strategy == "nnm:f=1+krum:f=1"


def test_what_a_name_would_lose_or_confuse_is_refused():
    marked, twins = Median(), [type("Twin", (Median,), {"__module__": __name__}) for _ in range(2)]
    marked.reference = torch.ones(3)
    for settings, cause in [
        ({"strategy": Median(mask=(1, 2))}, "holds more than the spec"),
        ({"strategy": marked}, "holds more than the spec"),
        ({"strategy": twins}, "two classes have the name 'twin'"),
        ({"attack": Median}, "instance of Attack"),
        ({"stages": Mute, "engine": "grpc"}, "cannot see this stages"),
        ({"model": [torch.nn.Flatten(), torch.nn.Flatten()]}, "only one model"),
        ({"jobs": 0}, "jobs must be"),
    ]:
        with pytest.raises(InputError, match=cause):
            hedgerow.sweep(out="sweep", **settings)
    assert not Path("sweep").exists()


def test_a_stage_with_each_rule_is_a_row_of_one_table():
    from hedgerow.study.report.writing import document_of

    grid = {"strategy": ["median", Median], "stages": ["none", Mute], "labels": {"mute": "Silence", "median": "Med"}}
    runs = hedgerow.sweep(out="sweep", attack="none", jobs=1, **grid, **SMALL)
    assert list(runs.strategy) == ["median"] * 2 + ["own-median"] * 2
    assert runs.loss[0] < runs.loss[1] == runs.loss[2] == runs.loss[3]
    before = set(Path().rglob("*"))
    tables = [
        part for section in document_of(Path("sweep")).sections for part in section.parts if hasattr(part, "rows")
    ]
    rows = [[row[0] for row in table.rows] for table in tables if table.name in ("table", "accuracy")]
    assert rows == [["Med", "Med with Silence", "own-median", "own-median with Silence"]] * 2
    assert set(Path().rglob("*")) == before


def test_a_sweep_in_which_every_cell_fails_raises_the_cause():
    with pytest.raises(HedgerowError, match="my own slip"):
        hedgerow.sweep(strategy=Broken, **SMALL)


@pytest.mark.slow
def test_an_audit_of_a_class_gives_its_worst_case():
    audit = hedgerow.audit(strategy=Plain, out="audit", budget=1, jobs=2, **SMALL)
    assert audit.worst == json.loads(Path("audit/audit.json").read_text())["worst"] and audit.page.exists()
    assert audit.worst == audit.table.accuracy.min() < audit.result["ceiling"]
    assert hedgerow.run(strategy=Plain, attack=audit.worst_attack, **SMALL).accuracy == audit.worst
    assert hedgerow.audit(out="audit", resume=True).worst == audit.worst

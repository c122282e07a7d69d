"""`recommended` names today's best rule, and whatever was stored under that name keeps the rule that it ran."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import hedgerow as api
from hedgerow import strategies
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config
from hedgerow.experiment.recommended import TODAY
from hedgerow.experiment.sources import read_toml
from hedgerow.runs.records import read_config
from hedgerow.strategies import make_rule
from hedgerow.study.report.results import read_results

STORED = Path(__file__).parent / "runs-0.1.0"
SWEEP = 'rounds = 2\n[grid]\nstrategy = ["recommended"]\nseed = [0, 1]\n'
# As release 0.1.0 named that sweep's first cell.
CELL = "digits_fedavg_iid_recommended_ipm-epsilon-100_7e4e9d4409"


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (" Recommended", TODAY),
        ("momentum + recommended:f=2,seed=3", f"momentum + {TODAY}:f=2,seed=3"),
        ("recommended-v2", "recommended-v2"),
        ("mine:like=recommended", "mine:like=recommended"),
        ("five-debts", "five-debts"),
    ],
)
def test_settings_hold_the_rule_that_the_name_stands_for(given, stored):
    assert Config.of({"defence": {"strategy": given}}).strategy == stored


def test_every_way_in_gives_the_same_rule_and_takes_the_released_arguments():
    for rule in (make_rule("recommended:f=2,seed=3"), strategies.Recommended(f=2, seed=3).rule):
        assert (rule.name, rule.f, rule.seed) == (TODAY, 2, 3)
    Path("mine.toml").write_text('format_version = 1\nstrategy = "recommended"\nrounds = 1')
    api.run("mine.toml", out="run")
    assert f'strategy = "{TODAY}"' in Path("run/config.toml").read_text()


def test_the_command_that_began_a_stored_run_continues_it(hedgerow, monkeypatch):
    monkeypatch.syspath_prepend(STORED)
    shutil.copytree(STORED / "recommended", "run")
    hedgerow("run --strategy recommended --resume --out run")
    run = api.run(strategy="recommended", out="run", resume=True)
    torch.testing.assert_close(run.state_dict(), load_file(STORED / "recommended.safetensors"), atol=1e-5, rtol=0)
    assert 'strategy = "five-debts"' in Path("run/config.toml").read_text()
    assert "strategy was 'five-debts'" in hedgerow(f"run --strategy {TODAY} --resume --out run", status=2)


@pytest.mark.parametrize("original", ["runs-0.1.0/chain", "defaults-0.2.0/bare", None])
def test_the_name_typed_into_a_copy_of_a_runs_settings_is_todays_rule(original):
    folder = STORED.parent / original if original else api.run(rounds=1, out="new").directory
    text = re.sub("strategy = .*", 'strategy = "recommended"', (folder / "config.toml").read_text())
    Path("config.toml").write_text(text)
    assert Config.of(read_toml(Path("config.toml"))).strategy == TODAY


def test_a_stored_sweep_goes_on_with_its_rule(hedgerow):
    Path("grid.toml").write_text(SWEEP)
    settings = Config(rounds=2, data_version=1).values() | {"strategy": "recommended"}
    Path("old").mkdir()
    manifest = {"format_version": 1, "title": "grid", "figures": [], "cells": {CELL: settings}}
    Path("old/sweep.json").write_text(json.dumps(manifest))
    hedgerow("sweep grid.toml --out old --jobs 1 --only strategy=recommended --only seed=0")
    assert [path.name for path in Path("old/cells").iterdir()] == [CELL]
    assert read_config(Path("old/cells", CELL)).strategy == "five-debts"
    assert "2 cells, 1 still to run" in hedgerow("sweep grid.toml --out old --dry-run")
    assert [result.config.strategy for result in read_results(Path("old"))[1]] == ["five-debts"]


def test_a_stored_audit_goes_on_with_its_rule(hedgerow, monkeypatch):
    def stop(sweep, *_):
        raise InputError(sweep.title)

    monkeypatch.setattr("hedgerow.study.audit.runs.run_sweep", stop)
    Path("old").mkdir()
    settings = {"format_version": 1} | Config().values() | {"strategy": "recommended"}
    Path("old/settings.toml").write_text(tomli_w.dumps(settings))
    for options in ("--strategy recommended", "", "--strategy recommended"):
        assert "audit of five-debts" in hedgerow(f"audit {options} --resume --out old", status=2)
    assert read_toml(Path("old/settings.toml"))["strategy"] == "five-debts"


def test_the_released_rules_state_is_refused_with_the_way_on():
    released = make_rule("five-debts", f=1)
    released(torch.eye(4))
    with pytest.raises(InputError, match="five-debts"):
        make_rule("recommended", f=1).restore(released.state())

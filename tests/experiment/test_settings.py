"""Grouped and flat names, and the two places that must list every setting."""

import re
from pathlib import Path

import pytest
import tomli
from commands import ROOT

import hedgerow
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import GROUPS, Config
from hedgerow.experiment.groups import Group
from hedgerow.experiment.sources import parse_assignments, read_source
from hedgerow.runs.flower_config import config_of_run, declared_keys
from hedgerow.study.sweep.grid import read_sweep


def from_file(text):
    Path("settings.toml").write_text(text)
    return Config.of(read_source("settings.toml"))


def test_each_setting_has_one_group():
    for key, field in Config.model_fields.items():
        assert sum(isinstance(mark, Group) for mark in field.metadata) == 1, key


def test_every_setting_is_the_same_under_its_grouped_name():
    config = Config(f=2, quorum=3, threads=2, target_accuracy=0.5, ray_address="Head:1", client_gpus=1, rounds=7)
    assert Config.of({f"{GROUPS[key].value}.{key}": value for key, value in config.values().items()}) == config


def test_tables_dotted_names_and_flat_names_mix():
    expected = Config(rounds=3, batch_size=8, strategy="median", evaluation="clients", evaluate_every=2)
    text = "rounds = 3\ndefense.strategy = 'median'\n[Training]\nBatch-Size = 8\n"
    assert from_file(text + "[evaluation]\nevaluation = 'clients'\nevaluate_every = 2") == expected
    assignments = "server.rounds=3 training={batch_size=8} strategy=median evaluation=clients"
    assert Config.of(parse_assignments([*assignments.split(), "evaluation.evaluate-every=2"])) == expected


def test_a_grouped_name_overrides_a_flat_one_from_an_earlier_source():
    Path("base.toml").write_text("batch_size = 4\n[server]\nrounds = 50\n[data]\nclients = 11")
    run = hedgerow.run("base.toml", out="run", rounds=1, training={"batch_size": 8})
    assert (run.config.batch_size, run.config.rounds, run.config.clients) == (8, 1, 11)


def test_sweeps_take_grouped_names():
    Path("flat.toml").write_text("rounds = 2\n[grid]\nbatch_size = [4, 8]\nstrategy = ['mean', 'median']")
    Path("tables.toml").write_text(
        "[server]\nrounds = 2\n[grid]\ndefence.strategy = ['mean', 'median']\n[grid.training]\nbatch_size = [4, 8]"
    )
    assert read_sweep("tables.toml").cells == read_sweep("flat.toml").cells
    kept = read_sweep("tables.toml", filters=["training.batch_size=8"]).cells.values()
    assert [config.batch_size for config in kept] == [8, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[server]\nbatch_size = 8", "batch_size belongs in [training], not in [server]"),
        ("batch_size = 8\n[training]\nbatch_size = 8", "set twice, as batch_size and as training.batch_size"),
        ("[trainig]\nbatch_size = 8", "unknown group of settings 'trainig'; did you mean 'training'?"),
        ("[training]\nbatch_sise = 8", "did you mean 'training.batch_size'?"),
        ("training = 8", "training is a group of settings"),
        ("[training]\nbatch_size = 0", "batch_size = 0 is not valid"),
    ],
)
def test_mistakes_with_groups_are_named(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        from_file(text)


def test_flwr_run_declares_every_setting():
    declared = tomli.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert declared == declared_keys(), "run: python .ci/declare_settings.py"
    expected = Config(attack="none", engine="ray", decay_after=(2, 5))
    assert config_of_run(declared | {"decay-after": "[2, 5]"}) == expected


def test_the_manual_has_a_row_for_each_setting_under_its_group():
    sections = re.findall(r"(?ms)^### `\[(\w+)\]`(.*?)(?=^#)", (ROOT / "docs/configuration.md").read_text())
    documented = {
        key: table
        for table, text in sections
        for first_cell in re.findall(r"(?m)^\|(.*?)\|", text)
        for key in re.findall(r"`(\w+)`", first_cell)
    }
    assert documented == {key: group.value for key, group in GROUPS.items()}

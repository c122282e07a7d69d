"""Runs and a sweep that Hedgerow 0.2.0 left unfinished, which rely on defaults that have changed since."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hedgerow as api
from hedgerow.experiment.config import Config
from hedgerow.experiment.migrations import respelt
from hedgerow.experiment.sources import read_toml
from hedgerow.study.report.results import read_results
from hedgerow.study.sweep.grid import read_sweep
from hedgerow.study.sweep.manifest import cell_namer, history_of

OPTIONS = {"bare": "", "named": "--strategy centered-clipping --attack backdoor:size=1"}


@pytest.fixture(autouse=True)
def _stored():
    shutil.copytree(Path(__file__).with_name("defaults-0.2.0"), ".", dirs_exist_ok=True)


def assert_model(run, expected):
    torch.testing.assert_close(api.load(run).state_dict(), load_file(f"{expected}.safetensors"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("repeated", [False, True])
def test_a_run_resumes_to_the_released_model_with_or_without_its_command(hedgerow, name, repeated):
    command = f"run {f'settings.toml {OPTIONS[name]}' * repeated} --resume --out {name}"
    hedgerow(command)
    assert_model(name, name)
    hedgerow(f"{command} --rounds 7")
    assert len(api.load(name).history) == 7


def test_it_resumes_from_python():
    api.run("settings.toml", strategy="centered-clipping", attack="backdoor:size=1", out="named", resume=True)
    assert_model("named", "named")


def test_todays_default_is_refused_when_it_is_spelt_out(hedgerow):
    output = hedgerow("run settings.toml --strategy centered-clipping:tau=auto --resume --out named", status=2)
    assert "strategy was 'centered-clipping:tau=10'" in output


def test_a_run_begun_today_notices_a_line_that_has_left_its_file(hedgerow):
    hedgerow("run settings.toml --set batch_size=4 --out new")
    assert "batch_size was 4" in hedgerow("run settings.toml --resume --out new", status=2)


def test_its_settings_file_repeats_it_and_a_copy_reads_data_as_today(hedgerow):
    assert "backdoor:size=1,scale=4" in hedgerow("run named/config.toml --out again")
    assert_model("again", "named")
    copy = Config.of(read_toml(Path(shutil.copy("named/config.toml", "mine.toml"))))
    assert (copy.strategy, copy.data_version) == ("centered-clipping:tau=10", 2)


def test_a_sweep_keeps_its_cells_and_gives_a_new_one_the_same_defaults(hedgerow):
    stored = {path: path.read_bytes() for path in Path("swept/cells").glob("*/*")}
    assert "4 cells, 1 still to run" in hedgerow("sweep grid.toml --out swept --jobs 1")
    assert {path: path.read_bytes() for path in stored} == stored
    results = read_results(Path("swept"))[1]
    assert [result.state for result in results] == ["finished"] * 4
    assert_model(next(result.path for result in results if result.config.seed == 1), "added-cell")
    assert "2 cells, 0 still to run" in hedgerow("sweep grid.toml --out swept --only strategy=centered-clipping")


def test_the_same_file_in_a_new_folder_has_todays_defaults_and_other_cells():
    old, new = read_sweep("grid.toml", history=history_of(Path("swept"))).cells, read_sweep("grid.toml").cells
    assert {config.attack for config in old.values()} == {"ipm:epsilon=100", "none", "backdoor:size=1,scale=4"}
    assert {config.strategy for config in new.values()} == {"agreement-filter", "centered-clipping"}
    assert not {cell_namer(Path("swept"))(config) for config in new.values()} & old.keys()


@pytest.mark.parametrize(
    ("key", "stored", "meant"),
    [
        ("strategy", "nnm+centered-clipping:f=1", "nnm+centered-clipping:f=1,tau=10"),
        ("strategy", "clipping:tau=1e+3+centered-clipping", "clipping:tau=1e+3+centered-clipping:tau=10"),
        ("strategy", "centered-clipping:f=1, tau = auto", "centered-clipping:f=1, tau = auto"),
        ("strategy", "validated:samples=20", "server-gains:samples=20,every_class=false"),
        ("attack", "distributed-backdoor:until=8", "distributed-backdoor:until=8,scale=4"),
        ("attack", "backdoor:scale=1", "backdoor:scale=1"),
        ("attack", "constrained-backdoor", "constrained-backdoor"),
    ],
)
def test_only_parameters_that_were_left_to_a_changed_default_are_spelt_out(key, stored, meant):
    assert respelt({key: stored}) == {key: meant} == respelt({key: meant})

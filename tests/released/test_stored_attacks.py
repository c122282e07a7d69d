"""Runs that release 0.1.0 left half-way, under attacks whose defaults have since been corrected."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import hedgerow as api
from hedgerow.study.report.results import read_results

STORED = Path(__file__).parent / "attacks-0.1.0"


@pytest.mark.parametrize(("name", "spelling"), [("min-max", "min-max:along=minus-std"), ("mimic", "mimic:place=0")])
def test_the_released_attack_resumes_and_has_a_spelling(name, spelling, monkeypatch):
    def gap(run):
        released = load_file(STORED / f"{name}.safetensors")
        return max((value - released[key]).abs().max() for key, value in run.state_dict().items())

    monkeypatch.syspath_prepend(STORED)
    shutil.copytree(STORED / name, "run")
    assert gap(api.run(out="run", resume=True)) < 1e-5
    assert read_results(Path("run"))[1][0].config.attack == spelling
    assert gap(api.run(STORED / name / "config.toml", attack=spelling, out="spelt")) < 1e-5
    assert gap(api.run(STORED / name / "config.toml", out="corrected")) > 1e-3

"""Runs that release 0.1.0 left after round 4 of 8 go on to the models that it gave when it was not stopped."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hedgerow as api

STORED = Path(__file__).parent / "runs-0.1.0"
RUNS = sorted(path.stem for path in STORED.glob("*.safetensors"))


@pytest.fixture(autouse=True)
def _released_code(monkeypatch):
    from hedgerow.attacks import ATTACKS
    from hedgerow.strategies import RULES

    monkeypatch.syspath_prepend(STORED)
    import released_code

    for registry, plugin in ((RULES, released_code.Smoothing), (ATTACKS, released_code.Scaling)):
        registry.pop(plugin.name, None)
        monkeypatch.setitem(registry, plugin.name, plugin)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes(name):
    shutil.copytree(STORED / name, "run")
    run = api.run(out="run", resume=True)
    torch.testing.assert_close(run.state_dict(), load_file(STORED / f"{name}.safetensors"), atol=1e-5, rtol=0)
    lines, stored = (Path(folder, "metrics.jsonl").read_text().splitlines() for folder in ("run", STORED / name))
    assert lines[:4] == stored[:4] and len(lines) == 8


@pytest.mark.parametrize("name", RUNS)
def test_the_same_settings_give_the_same_model(name):
    run = api.run(STORED / name / "config.toml", out="run")
    torch.testing.assert_close(run.state_dict(), load_file(STORED / f"{name}.safetensors"), atol=1e-5, rtol=0)


def test_a_finished_run_opens_and_gets_back_a_lost_model():
    shutil.copytree(STORED / "finished", "run")
    before = api.load("run")
    summary, expected = before.summary, load_file(STORED / "finished/model.safetensors")
    assert len(before.history) == 8
    Path("run/model.safetensors").unlink()
    run = api.run(out="run", resume=True)
    torch.testing.assert_close(run.state_dict(), expected, atol=0, rtol=0)
    assert run.summary == summary

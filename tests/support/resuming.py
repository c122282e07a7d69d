"""Cutting a run short, and comparing runs exactly."""

from pathlib import Path

import pytest
from commands import records

from hedgerow.engines.launch import run_experiment


class PowerCut(Exception):
    pass


def crash(config, at_round, out="run"):
    def on_round(record):
        if record["round"] == at_round:
            raise PowerCut

    with pytest.raises(PowerCut):
        run_experiment(config.model_copy(update={"checkpoint_seconds": 0}), Path(out), resume=True, on_round=on_round)


def timeless(run):
    return [line | {"seconds": 0, "time": None} for line in records(run)]


def assert_same_runs(first, second):
    assert Path(first, "model.safetensors").read_bytes() == Path(second, "model.safetensors").read_bytes()
    assert timeless(first) == timeless(second)


def assert_resumes_exactly(config, at_round=3):
    """Leaves the unbroken run in `whole`."""
    crash(config, at_round)
    run_experiment(config, Path("run"), resume=True)
    run_experiment(config, Path("whole"))
    assert_same_runs("run", "whole")

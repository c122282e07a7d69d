from pathlib import Path

import pytest
from commands import records
from resuming import crash

from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.observers import OBSERVERS, Observer

SMALL = {"clients": 3, "attack": "none", "rounds": 4, "device": "cpu"}


@pytest.fixture
def heard(monkeypatch):
    events = []

    class Listening(Observer):
        label: str = ""
        fails_at: int = 0

        def begin(self, plan, directory):
            events.append((self.label, directory.path.name))

        def on_round(self, record):
            events.append(record["round"])
            record.clear()
            assert events[-1] != self.fails_at

        def end(self, summary):
            events.append(("end", summary["rounds"]))

        def close(self):
            events.append("closed")

    monkeypatch.setitem(OBSERVERS, "listening", Listening)
    return events


def test_an_observer_hears_every_round_and_may_be_added_on_resume(heard):
    crash(Config.of(SMALL), 3)
    run_experiment(Config.of(SMALL | {"observers": "listening:fails_at=9,label=Mine"}), Path("run"), resume=True)
    assert heard == [("Mine", "run"), 3, 4, ("end", 4), "closed"]


def test_an_observer_that_fails_or_meddles_harms_no_run(heard, caplog):
    summary = run_experiment(Config.of(SMALL | {"observers": ["listening:fails_at=2"]}), Path("run")).summary
    assert heard[1:] == [1, 2, "closed"] and "going on without observer" in caplog.text
    assert summary["rounds"] == len(records("run")) == 4


def test_an_unknown_observer_is_refused_before_anything_is_written():
    with pytest.raises(InputError, match="unknown observer"):
        run_experiment(Config.of(SMALL | {"observers": "nobody"}), Path("run"))
    assert not Path("run").exists()

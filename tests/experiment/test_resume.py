import json
import random
import resource
import signal
import time
from pathlib import Path

import pytest
import safetensors.torch
from commands import rounds_done, until
from resuming import assert_same_runs, crash

from hedgerow.common.errors import InputError
from hedgerow.common.locking import exclusive
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.runs.records import read_config

RUN = Path("run")
# The rule, the momentum and the schedule all carry state, and the attack reads the rule's.
STATEFUL = Config(attack="adaptive", server_momentum=0.5, decay_after=(40, 150), rounds=300, threads=1, device="cpu")
OPTIONS = (
    "--attack adaptive --set server_momentum=0.5 --set decay_after=[40,150] --rounds 300 --set threads=1 --device cpu"
)


def assert_same_as_uninterrupted(config):
    run_experiment(config, Path("whole"))
    assert_same_runs(RUN, "whole")


def contents(folder=RUN):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.mark.slow
def test_kills_and_signals_at_random_moments(commands):
    moments = random.Random(0)
    stops = [
        (signal.SIGKILL, 0),
        (signal.SIGKILL, 0.05),
        (signal.SIGINT, 99),
        (signal.SIGKILL, 0),
        (signal.SIGTERM, 99),
    ]
    for number, interval in stops:
        target = rounds_done(RUN) + moments.randint(1, 20)
        command = commands.hedgerow(f"run {OPTIONS} --out run --resume --set checkpoint_seconds={interval}")
        until(lambda target=target: rounds_done(RUN) >= target)
        time.sleep(moments.random() / 50)
        command.send_signal(number)
        if number == signal.SIGKILL:
            command.wait()
        else:
            assert "--resume --out run" in command.ends_with(128 + number)
            with safetensors.safe_open(RUN / "checkpoint.safetensors", "pt") as file:
                assert json.loads(file.metadata()["notes"])["progress"]["rounds"] == rounds_done(RUN)
    commands.hedgerow("run --out run --resume").ends_with(0)
    assert_same_as_uninterrupted(STATEFUL)


@pytest.mark.parametrize(
    "strategy",
    [
        "recommended",
        "five-debts",
        "momentum+arc+nnm+caf",
        "bucketing+median:f=4",
        "dnc:coordinates=99",
        "signguard",
        "fltrust",
        "validated",
    ],
)
def test_defences_with_memory_or_randomness_resume_exactly(strategy):
    config = Config(strategy=strategy, attack="optimal-ipm:jitter=0.1,evaluations=10", rounds=6, placement="random")
    crash(config, 4)
    run_experiment(config, RUN, resume=True)
    assert_same_as_uninterrupted(config)


@pytest.mark.parametrize("at_round", [1, 4, 8])
def test_a_half_written_line_is_replaced(at_round):
    config = Config(strategy="centered-clipping:tau=0.01", attack="noise", rounds=8)
    crash(config, at_round)
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"round": 9')
    run_experiment(config, RUN, resume=True)
    assert_same_as_uninterrupted(config)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b'rounds\\": 3', b'rounds\\": 2'),
    ],
)
def test_a_damaged_checkpoint_is_named_and_nothing_is_lost(damage):
    config, path = Config(rounds=8), RUN / "checkpoint.safetensors"
    crash(config, 4)
    path.write_bytes(damage(path.read_bytes()))
    before = contents()
    with pytest.raises(InputError, match="is damaged"):
        run_experiment(config, RUN, resume=True)
    assert contents() == before
    path.unlink()
    run_experiment(config, RUN, resume=True)
    assert_same_as_uninterrupted(config)


def test_a_failed_write_keeps_the_last_checkpoint(commands):
    config = Config(rounds=8)
    crash(config, 4)
    before = contents()["checkpoint.safetensors"]
    # A limit on file size fails a write part-way, as a full disk does.
    command = commands.hedgerow(
        "run --out run --resume", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    )
    assert "cannot write run/checkpoint.safetensors" in command.ends_with(1)
    assert contents()["checkpoint.safetensors"] == before
    run_experiment(config, RUN, resume=True)
    assert_same_as_uninterrupted(config)


def test_a_run_is_never_overwritten_or_shared():
    config = Config(rounds=2)
    summary = run_experiment(config, RUN).summary
    before = contents()
    assert read_config(RUN) == config
    assert run_experiment(config, RUN, resume=True).summary == summary
    with pytest.raises(InputError, match="already holds a run"):
        run_experiment(config, RUN)
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        run_experiment(Config(rounds=2, seed=1), RUN, resume=True)
    with exclusive(RUN), pytest.raises(InputError, match="in use"):
        run_experiment(config, RUN, resume=True)
    with pytest.raises(InputError, match="holds other files"):
        run_experiment(config, Path(), resume=True)
    assert contents() == before
    assert run_experiment(config).directory != run_experiment(config).directory


def test_a_later_format_is_refused():
    crash(Config(rounds=8), 4)
    path = RUN / "config.toml"
    path.write_text(path.read_text().replace("format_version = 2", "format_version = 3"))
    with pytest.raises(InputError, match="format version 3"):
        run_experiment(Config(rounds=8), RUN, resume=True)

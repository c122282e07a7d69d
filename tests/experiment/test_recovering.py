"""Rolling back, adding rounds and starting from a model. None of them loses the earlier result."""

import hashlib
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from commands import ROOT, model_gap, records, summary
from safetensors.torch import load_file, save_file

from hedgerow import InputError, load, run
from hedgerow.common.locking import exclusive
from hedgerow.runs.kept_checkpoints import kept_path, kept_rounds, surplus
from hedgerow.runs.provenance import read_events

STATEFUL = {"attack": "adaptive", "server_momentum": 0.5, "clients": 8, "byzantine": 2, "evaluate_every": 2}
SMALL = {"attack": "none", "strategy": "mean", "clients": 2}
FROZEN = """
from torch import nn

def build():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    model[1].requires_grad_(False)
    return model
"""


def files(folder):
    paths = (path.relative_to(folder) for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path: Path(folder, path).read_bytes() for path in paths if path.parts[0] != "superseded"}


def untimed(folder):
    return [line | {"seconds": 0, "time": None} for line in records(folder)]


@pytest.fixture
def released():
    shutil.copytree(ROOT / "tests/released/tables-0.1.0", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(("count", "budget", "room"), [(30, 1e9, 30), (30, 1000, 10), (1, 1e9, 1)])
def test_thinning_keeps_to_the_budget_and_leaves_old_rounds_reachable(count, budget, room):
    sizes = {}
    for number in range(1, 2001):
        sizes[number] = 100
        for unwanted in surplus(sizes, count, budget):
            del sizes[unwanted]
        assert len(sizes) == min(number, room) and number in sizes
    if room > 1:
        gaps = [later - earlier for earlier, later in pairwise([0, *sizes])]
        assert max(gaps) <= 3.5 * 2000 / room and gaps[-1] < max(gaps) / 8


def test_what_a_run_and_a_sweep_keep(hedgerow, caplog):
    assert kept_rounds(run(rounds=45, **SMALL).directory) == [10, 20, 30, 40]
    limited = run(rounds=12, checkpoint_seconds=0, keep_megabytes=0.07, **SMALL).directory
    assert len(kept_rounds(limited)) == 3
    assert sum(kept_path(limited, number).stat().st_size for number in kept_rounds(limited)) <= 70_000
    assert not kept_rounds(run(rounds=12, keep_megabytes=0.001, **SMALL).directory)
    assert "more than keep_megabytes" in caplog.text
    Path("grid.toml").write_text("rounds = 12\nclients = 2\nattack = 'none'")
    hedgerow("sweep grid.toml --out swept")
    assert [kept_rounds(cell) for cell in Path("swept/cells").iterdir()] == [[]]


@pytest.mark.parametrize(
    "settings",
    [
        STATEFUL,
        SMALL | {"algorithm": "scaffold", "model": "frozen_base:build", "evaluate_every": 2},
        {"algorithm": "mocha", "dataset": "synthetic:tasks=4", "evaluate_every": 2},
    ],
    ids=["rule", "frozen", "mocha"],
)
def test_a_run_that_is_rolled_back_is_the_shorter_run_and_resumes_exactly(hedgerow, settings):
    Path("frozen_base.py").write_text(FROZEN)
    run(out="run", rounds=8, **settings)
    run(out="short", rounds=4, **settings)
    before = files("run")
    assert "run/superseded/1" in hedgerow("rollback run --to 4")
    assert files("run/superseded/1") == before
    assert model_gap("run", "short") == 0 and untimed("run") == untimed("short")
    assert summary("run") is None and kept_rounds(Path("run")) == [2, 4]
    assert not Path("run/clients/round-6.npz").exists()
    hedgerow("run --resume --out run")
    assert model_gap("run", "run/superseded/1") == 0 and untimed("run") == untimed("run/superseded/1")
    assert files("run/superseded/1") == before
    assert [(e["event"], e["round"], e["from_round"]) for e in read_events(Path("run"))] == [("rolled back", 4, 8)]


def test_rollbacks_that_are_refused_or_go_elsewhere_change_nothing(hedgerow):
    run(out="run", rounds=8, **STATEFUL)
    kept_path(Path("run"), 6).write_bytes(b"spoilt")
    Path("run/checkpoint.safetensors").write_bytes(b"spoilt")
    before = files("run")
    assert "the nearest before it is 4" in hedgerow("rollback run --to 5", 2)
    assert "has played 8 rounds" in hedgerow("rollback run --to 8", 2)
    assert "choose another round" in hedgerow("rollback run --to 6", 2)
    assert "inside the run" in hedgerow("rollback run --to 4 --out run/copy", 2)
    assert "not a run" in hedgerow("rollback nowhere --to 4", 2)
    with exclusive(Path("run")):
        assert "in use" in hedgerow("rollback run --to 4", 2)
    for number in (0, 4):
        hedgerow(f"rollback run --to {number} --out from-{number}")
        assert len(records(f"from-{number}")) == number
        hedgerow(f"run --resume --out from-{number}")
        assert model_gap("run", f"from-{number}") == 0
    assert files("run") == before and not Path("run/superseded").exists()


def test_rounds_that_were_undone_have_still_spent_their_privacy(hedgerow):
    private = SMALL | {"privacy_clip": 1, "privacy_noise": 2, "evaluate_every": 2}
    run(out="run", rounds=6, **private)
    hedgerow("rollback run --to 2")
    assert run(out="run", resume=True).summary["epsilon"] == run(rounds=10, **private).summary["epsilon"]


def test_added_rounds_give_the_longer_run(hedgerow):
    run(out="run", rounds=5, **STATEFUL)
    before = files("run")
    assert "rounds was 5 and is now 4" in hedgerow("run --resume --out run --rounds 4", 2)
    assert "--start-from run" in hedgerow("run --resume --out run --rounds 9 --strategy median", 2)
    assert files("run") == before
    hedgerow("run --resume --out run --rounds 9")
    whole = run(rounds=9, **STATEFUL)
    assert model_gap("run", whole.directory) == 0 and load("run").config == whole.config
    assert summary("run") | {"seconds_per_round": 0} == whole.summary | {"seconds_per_round": 0}
    kept, log = files("run/superseded/1"), Path("events.jsonl")
    assert kept.pop(log).startswith(before.pop(log)) and kept == before and 5 in kept_rounds(Path("run"))
    (event,) = read_events(Path("run"))
    assert (event["from_rounds"], event["to_rounds"], event["earlier_result"]) == (5, 9, "superseded/1")


def test_added_rounds_announce_a_stretched_schedule_and_respect_a_target(caplog):
    run(out="run", rounds=2, algorithm="reptile", dataset="synthetic:tasks=4", attack="none", adapt_steps=1)
    run(out="run", resume=True, rounds=8)
    assert "moves from 0.5 to 0.75" in caplog.text
    run(out="early", target_accuracy=0.2, stop_at_target=True, **SMALL)
    with pytest.raises(InputError, match="stopped at its target"):
        run(out="early", resume=True, rounds=200)


def test_runs_of_the_release_roll_back_take_more_rounds_and_start_others(hedgerow, released):
    assert "it has 0, 12" in hedgerow("rollback clean --to 5", 2)
    hedgerow("rollback clean --to 0 --out again")
    hedgerow("run --resume --out again --rounds 15")
    assert [stage["hedgerow"] != "0.1.0" for stage in load("again").provenance] == [True]
    hedgerow("run clean/config.toml --start-from clean --rounds 1 --set server_rate=1e-9 --out next")
    assert model_gap("clean", "next") < 1e-7
    hedgerow("run --resume --out clean --rounds 15")
    assert model_gap("clean", "again") < 1e-5
    stages = [(stage["first_round"], stage["hedgerow"] == "0.1.0") for stage in load("clean").provenance]
    assert stages == [(1, True), (13, False)]
    hedgerow("rollback clean --to 12")
    assert model_gap("clean", "clean/superseded/1") == 0
    assert [stage["hedgerow"] for stage in load("clean").provenance] == ["0.1.0"]


def test_a_start_reaches_every_engine_with_its_frozen_weights_and_outlives_its_source(hedgerow):
    Path("frozen_base.py").write_text(FROZEN)
    settings = SMALL | {"model": "frozen_base:build", "evaluate_every": 1}
    first = run(out="first", rounds=10, seed=7, **settings)
    for engine in ("local", "grpc"):
        second = run(out=engine, start_from="first", rounds=3, engine=engine, **settings)
        assert torch.equal(second.state_dict()["1.weight"], first.state_dict()["1.weight"])
        assert records(engine)[0]["accuracy"] > 0.7 > records("first")[0]["accuracy"]
    assert model_gap("local", "grpc") < 1e-5
    (event,) = read_events(Path("local"))
    assert event["sha256"] == hashlib.sha256(Path("first/model.safetensors").read_bytes()).hexdigest()
    shutil.rmtree("first")
    for number in (1, 0):
        hedgerow(f"rollback local --to {number}")
        hedgerow("run --resume --out local")
        assert model_gap("local", "local/superseded/1") == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.pop("1.bias"), "lacks the model's 1.bias"),
        (lambda model: model.update(extra=torch.ones(1)), "a tensor 'extra'"),
        (lambda model: model.update({"1.bias": torch.ones(1)}), r"shape \[1\], and the model's has \[64\]"),
        (lambda model: model.update({"1.bias": torch.ones(64, dtype=torch.int8)}), "torch.int8"),
        (lambda model: model["1.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(change, message):
    model = {key: tensor.half() for key, tensor in run(rounds=1, **SMALL).state_dict().items()}
    save_file(model, "Good.safetensors")
    still = run(start_from=Path("Good.safetensors"), rounds=1, server_rate=1e-9, **SMALL)
    torch.testing.assert_close(still.state_dict(), {k: t.float() for k, t in load_file("Good.safetensors").items()})
    change(model)
    save_file(model, "bad.safetensors")
    torch.save(model, "model.pt")
    for source, cause in [("bad.safetensors", message), ("model.pt", "not a whole safetensors"), ("x", "no such")]:
        with pytest.raises(InputError, match=cause):
            run(out="run", start_from=source, **SMALL)
    assert not files("run")


def test_a_table_that_is_prepared_in_another_way_is_refused():
    random = np.random.default_rng(0)
    table = pandas.DataFrame({"a": random.normal(size=60), "b": random.normal(size=60), "label": ["x", "y"] * 30})
    table.to_csv("first.csv", index=False)
    run(out="first", dataset="first.csv", rounds=1, **SMALL)
    others = {"features": table[["b", "a", "label"]], "classes": table.replace("x", "z"), "scaling": table[:40]}
    for part, other in others.items():
        other.to_csv(f"{part}.csv", index=False)
        with pytest.raises(InputError, match=f"other {part}.*schema=first/schema.json"):
            run(dataset=f"{part}.csv", start_from="first/model.safetensors", **SMALL)
    for part in ("features", "scaling"):
        second = run(dataset=f"{part}.csv:schema=first/schema.json", start_from="first", rounds=1, **SMALL)
        assert second.data["input_shift"] == load("first").data["input_shift"]

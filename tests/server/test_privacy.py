"""The epsilon that a run states counts all that was sent for its model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT, summary

import hedgerow as library
from hedgerow import InputError, epsilon, run
from hedgerow.engines.local import LocalFederation

pytest.importorskip("opacus")

PLAIN = {"clients": 2, "attack": "none", "strategy": "mean", "device": "cpu"}
PRIVATE = PLAIN | {"privacy_clip": 0.3, "privacy_noise": 20}


def together(*stages):
    """Gaussian mechanisms compose into one, whose precision is the sum of theirs."""
    return pytest.approx(epsilon(sum(rounds / noise**2 for noise, rounds in stages) ** -0.5, 1))


def test_a_round_that_is_cut_short_and_those_that_are_repeated_all_count(monkeypatch):
    gather, sent = LocalFederation.gather, []

    def dying(self, assignment):
        sent.append(assignment.round)
        if len(sent) == 4:
            raise KeyError("killed")
        return gather(self, assignment)

    monkeypatch.setattr(LocalFederation, "gather", dying)
    with pytest.raises(KeyError):
        run(out="run", rounds=5, checkpoint_seconds=1000, **PRIVATE)
    assert run(out="run", resume=True).summary["epsilon"] == epsilon(20, len(sent)) and len(sent) > 5
    assert run(out="run", resume=True, rounds=7).summary["epsilon"] == epsilon(20, len(sent)) and sent[-1] == 7


def test_the_whole_chain_of_starting_models_counts_after_the_sources_have_gone():
    run(out="a", rounds=3, **PRIVATE)
    run(out="b", rounds=2, start_from="a/model.safetensors", **PRIVATE | {"privacy_noise": 5})
    shutil.rmtree("a")
    assert run(out="c", rounds=1, start_from="b", **PRIVATE).summary["epsilon"] == together((20, 4), (5, 2))
    shutil.rmtree("b")
    assert run(out="c", resume=True, rounds=3).summary["epsilon"] == together((20, 6), (5, 2))


@pytest.mark.parametrize(("source", "reason"), [("plain", "trained without noise"), ("copy.safetensors", "no record")])
def test_a_model_that_began_without_noise_has_no_epsilon_nor_have_its_heirs(hedgerow, source, reason):
    run(out="plain", rounds=1, **PLAIN)
    shutil.copy("plain/model.safetensors", "copy.safetensors")
    run(out="tuned", rounds=2, start_from=source, **PRIVATE)
    printed = hedgerow(
        "run --clients 2 --attack none --strategy mean --set privacy_clip=1 --set privacy_noise=20 --rounds 1 "
        "--start-from tuned --out heir"
    )
    assert "The model has no epsilon" in printed and reason in printed
    assert summary("heir")["epsilon"] is None and summary("heir")["epsilon_of_updates"] == together((20, 3))


def test_a_rule_that_reads_the_clients_samples_leaves_the_model_no_epsilon():
    result = run(rounds=1, **PRIVATE | {"strategy": "fltrust"}).summary
    assert result["epsilon"] is None and "clients' samples" in result["no_epsilon"][0]


def test_a_restart_under_changed_code_keeps_the_account():
    for width, rounds in ((3, 2), (4, 4)):
        Path("own.py").write_text(f"WIDTH = {width}\n")
        settings = PRIVATE | {"plugins": ["own.py"], "on_code_change": "restart"}
        assert run(out="run", resume=True, rounds=2, **settings).summary["epsilon"] == epsilon(20, rounds)


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 1, "rounds": -1, "inherited": [], "uncovered": []}'])
def test_a_damaged_account_is_refused(content):
    run(out="run", rounds=1, **PRIVATE)
    Path("run/privacy.json").write_text(content)
    for settings in ({"out": "run", "resume": True, "rounds": 2}, PRIVATE | {"start_from": "run"}):
        with pytest.raises(InputError, match=r"privacy\.json"):
            run(**settings)


def test_exact_statistics_of_the_rows_are_never_stored_beside_an_epsilon(hedgerow):
    for name, oldest in (("secret", 70), ("public", 50)):
        rows = [f"{20 + k * 7 % oldest},{('north', 'south')[k % 2]},{'ab'[k % 3 == 0]}" for k in range(120)]
        Path(f"{name}.csv").write_text("\n".join(["age,ward,label", *rows]))
    inputs = np.random.default_rng(0).normal(5, size=(50, 3))
    np.savez("own.npz", x=inputs, y=inputs[:, 0] > 5)
    np.savez("amounts.npz", x=inputs, y=inputs[:, 0])
    for dataset, advice in {
        "secret.csv": "schema=FILE",
        "secret.csv:standardise=false": "schema=FILE",
        "own.npz": "standardise=false",
        "amounts.npz:task=regression,standardise=false": "labels",
    }.items():
        with pytest.raises(InputError, match=f"exact statistics.*{advice}"):
            run(dataset=dataset, rounds=1, **PRIVATE)
    hedgerow("schema public.csv --out schema.json")
    for dataset in ("own.npz:standardise=false", "secret.csv:schema=schema.json"):
        assert run(dataset=dataset, out=dataset[:3], rounds=1, **PRIVATE).summary["epsilon"] == epsilon(20, 1)
    stored, given = (json.loads(Path(folder, "schema.json").read_text()) for folder in ("sec", "."))
    assert stored["columns"][0] == given["columns"][0] and not any(stored["columns"][1].get("shift", []))


def test_simulated_private_clients_keep_their_scores_too():
    result = run(rounds=1, evaluation="clients", **PRIVATE).summary
    assert result["accuracy"] is None and not result.get("site_scores")


def test_the_private_runs_of_0_2_0_are_counted_from_their_records():
    shutil.copytree(ROOT / "tests/released/privacy-0.2.0", ".", dirs_exist_ok=True)
    data = {"dataset": library.load("second").config.dataset}
    assert run(rounds=1, start_from="second", **PRIVATE | data).summary["epsilon"] == together((20, 4), (10, 2))
    assert run(out="second", resume=True, rounds=3).summary["epsilon"] == together((20, 3), (10, 3))
    Path("first/summary.json").unlink()
    assert run(out="first", resume=True, rounds=4).summary["epsilon"] == together((20, 5))
    scaled = run(out="scaled", resume=True, rounds=3).summary
    assert scaled["epsilon"] is None and scaled["epsilon_of_updates"] == together((20, 3))


def test_accounting_leaves_the_root_logger_alone():
    script = "import logging, hedgerow; hedgerow.epsilon(20, 10); print(logging.root.handlers, logging.root.level)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[] 30"

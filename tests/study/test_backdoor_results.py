"""What an audit and a paper's tables say of backdoors."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import records, summary

from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.study.audit.candidates import named
from hedgerow.study.audit.repairs import Planted, repairs
from hedgerow.study.audit.runs import Finding
from hedgerow.study.report.results import read_results
from hedgerow.study.report.tables import Table
from hedgerow.study.report.writing import document_of

SMALL = {"clients": 8, "byzantine": 2, "rounds": 25, "device": "cpu", "strategy": "mean"}
GRID = """
clients = 6
byzantine = 2
rounds = 16
evaluate_every = 2
device = "cpu"
[grid]
strategy = ["mean", "krum:f=1"]
attack = ["none", "backdoor:scale=3,until=12"]
"""


def planted(attack, **settings):
    config = Config.of(SMALL | settings | {"attack": attack})
    return Finding(named(attack), config, Path(attack), run_experiment(config, Path(attack)).summary)


def test_the_best_and_the_evasive_backdoor_are_repaired_and_scored_on_other_samples():
    found, threads = [*map(planted, ["edge-case", "evasive-backdoor", "model-replacement"])], torch.get_num_threads()
    result = repairs(found, Path("audit"), lambda *_: None)
    assert list(result) == ["model-replacement", "evasive-backdoor"] and torch.get_num_threads() == threads
    for finding in found[1:]:
        before = result[finding.config.attack]["before"]
        assert before["success"] == pytest.approx(finding.summary["backdoor_success"], abs=0.1)
    best = result["model-replacement"]
    assert best["after"]["success"] < 0.2 < 0.9 < best["before"]["success"] and best["suspects"] == best["attackers"]
    own = Planted(Path("audit", best["run"]))
    trusted, scored = ({*map(tuple, x.flatten(1).tolist())} for x, _ in (own.trusted, own.dataset.batch(own.scored)))
    assert (len(trusted), len(scored)) == (best["trusted"], best["scored"]) and not trusted & scored
    assert json.loads(json.dumps(result)) == repairs(found, Path("audit"), pytest.fail)


def test_too_few_held_out_samples_refuse_the_repair_and_not_the_audit():
    inputs = np.random.default_rng(0).normal(size=(200, 16))
    np.savez("few.npz", x=inputs, y=(inputs[:, 0] > 0).astype(int))
    found = planted("model-replacement", dataset="few.npz", rounds=5, batching="loop")
    (result,) = repairs([found], Path("audit"), lambda *_: None).values()
    assert "too few" in result["refused"]


def test_a_sweeps_tables_agree_with_its_records(hedgerow):
    Path("grid.toml").write_text(GRID)
    hedgerow("sweep grid.toml --out sweep --jobs 1")
    parts = [part for section in document_of(Path("sweep")).sections if section.for_paper for part in section.parts]
    tables = {part.name: part.rows for part in parts if isinstance(part, Table)}
    quiet, mean, _, krum = (run.path for run in read_results(Path("sweep"))[1])
    for run, row in zip((mean, krum), tables["accuracy-and-success"], strict=True):
        assert row[1] == f"{100 * summary(run)['accuracy']:.1f} / {100 * summary(run)['backdoor_success']:.1f}"
    assert summary(mean)["backdoor_success"] > 0.5 and tables["lifespan"] == [["mean", "≥ 4.0"], ["krum:f=1", "0.0"]]
    flagged = [k for line in records(krum)[:12] for k, share in enumerate(line["trust"]) if share < 0.5 / 6]
    caught = sum(client < 2 for client in flagged)
    expected = ["- / 0.0", f"{100 * caught / len(flagged):.1f} / {100 * caught / 24:.1f}"]
    assert [row[1] for row in tables["precision-and-recall"]] == expected
    sizes = [sum(records(quiet)[0][key]) / 1e6 for key in ("bytes_up", "bytes_down")]
    costs = [1000 * summary(quiet)["seconds_per_round"], *sizes]
    assert list(map(float, tables["costs"][0][1:])) == pytest.approx(costs, rel=1e-3)

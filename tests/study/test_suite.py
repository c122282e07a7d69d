import hashlib
import json
import shlex
from pathlib import Path

import pytest
from commands import summary

from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.server.planning import make_plan
from hedgerow.strategies import RULES
from hedgerow.study.audit import candidates
from hedgerow.study.audit.doubt import doubted
from hedgerow.study.audit.federations import SUITES, Federation, Suite
from hedgerow.study.audit.standings import standing
from hedgerow.study.audit.suite import run_suite
from hedgerow.study.audit.suite_page import write_suite_page

EVERYDAY = SUITES["everyday"]
PLUGIN = """
from hedgerow.strategies import RULES, Aggregate, Rule

@RULES.register("shortest")
class Shortest(Rule):
    def reduce(self, updates):
        lengths = updates.norm(dim=1)
        return Aggregate.mean_of(updates, (lengths <= lengths.median()).double().numpy())
"""


@pytest.fixture
def tiny(monkeypatch):
    federation = Federation("tiny", "blobs:samples=700", "sizes:of=1/1/1/1/10", 5, 1, 3, 1, {"learning_rate": 0.3})
    monkeypatch.setitem(SUITES, "tiny", Suite(1, [federation]))
    yield federation
    RULES.pop("shortest", None)


@pytest.mark.slow
def test_a_plugin_that_drops_the_large_client_is_shown_up_and_a_seed_is_added(tiny, hedgerow):
    Path("mine.py").write_text(PLUGIN)
    first = run_suite("tiny", {"strategy": "shortest", "plugins": ["mine.py"], "seed": 3}, Path("suite"))
    own = first["federations"]["tiny"]
    assert own["doubted"] == 1 and own["quiet_runs"] == 10 and all(4 in run for run in own["seeds"][0]["doubted"])
    assert own["fedavg"] - own["no_attack"] > 0.2 and not first["failures"]
    plain = tiny.config({"strategy": "mean", "weight_cap": 100, "attack": "none", "seed": 3})
    assert run_experiment(plain, Path("plain")).summary["accuracy"] == own["fedavg"]
    worst = own["seeds"][0]["attacks"][own["searched"]["attack"]]
    hedgerow(shlex.join([*shlex.split(worst["command"])[1:], "--out", "again"]))
    assert summary("again")["accuracy"] == own["searched"]["worst"] <= own["everyday"]["worst"]

    done = {path: path.stat().st_mtime_ns for path in Path("suite").rglob("summary.json")}
    with pytest.raises(InputError, match="strategy was 'shortest'"):
        run_suite("tiny", {"strategy": "median"}, Path("suite"), resume=True)
    both = run_suite("tiny", {"seed": 4}, Path("suite"), resume=True)
    assert both == json.loads(Path("suite/suite.json").read_text()) and both["seeds"] == [3, 4]
    assert both["federations"]["tiny"]["seeds"][0] == own["seeds"][0]
    assert done == {path: path.stat().st_mtime_ns for path in done}
    assert "label-shift" in write_suite_page(both, Path("page")).read_text()


def test_a_rule_that_needs_more_clients_is_left_out_with_the_cause(tiny):
    result = run_suite("tiny", {"strategy": "bulyan"}, Path("suite"))
    assert not result["federations"] and "7" in result["refused"]["tiny"]
    with pytest.raises(InputError, match="add --resume"):
        run_suite("tiny", {}, Path("suite"))
    Path("suite/options.json").write_text(json.dumps({"format_version": 1, "suite": "tiny", "version": 0}))
    with pytest.raises(InputError, match="version was 0"):
        run_suite("tiny", {}, Path("suite"), resume=True)


def test_bad_suites_are_refused_before_anything_is_written(hedgerow):
    assert "everyday" in hedgerow("audit --suite evryday --out suite", status=2)
    assert "takes no clients" in hedgerow("audit --suite everyday --clients 4 --out suite", status=2)
    assert "krum" in hedgerow("audit --suite everyday --strategy krumm --out suite", status=2)
    assert not Path("suite").exists()


def test_the_everyday_suite_is_the_one_that_its_version_names():
    digest = hashlib.sha256(repr(EVERYDAY.federations).encode())
    for federation in EVERYDAY.federations:
        plan = make_plan(federation.config({"strategy": "mean"}))
        samples, shares = plan.training_data()
        lists = candidates.everyday_faults, candidates.standard_attacks, candidates.framing_attacks
        attacks = [each(plan) for each in (*lists, candidates.quick_attacks)]
        assert len(attacks[0]) == 8 and len(attacks[2]) == 3
        facts = [one.spec(100) for each in attacks for one in each], round(samples.inputs.double().sum().item(), 1)
        digest.update(repr((facts, sorted(map(len, shares)) if federation.iid else None)).encode())
    assert (EVERYDAY.version, digest.hexdigest()[:12]) == (1, "4f0e18970a86")


def record(trust, **others):
    return {"trust": trust, "dropped": {}, "skipped": None} | others


def test_doubt_goes_by_the_last_rounds_in_which_the_rule_saw_a_client():
    early = [record([1, 0, 0, 0])] * 3
    assert doubted([*early, record([0.13, 0.29, 0.29, 0.29])], ()) == []
    assert doubted([*early, record([0, 0.44, 0.44, 0.12])], ()) == [0, 3]
    assert doubted([*early, record([0, 0.44, 0.44, 0.12])], [0]) == [3]
    assert doubted([record([0.2, 0.8, 0], clients=[1, 2, 3], dropped={"3": "late"})], ()) == [1]
    assert doubted([record([0] * 4, skipped="too few")], ()) == []


def test_a_fault_is_averaged_over_the_seeds_and_the_search_takes_the_worst_of_each():
    def audit(**scores):
        attacks = {
            spec: {"score": score, "fedavg": 0.7, "searched": spec.startswith("found"), "doubted": [1] * (score < 0.6)}
            for spec, score in scores.items()
        }
        return {"ceiling": 0.9, "fedavg": 0.9, "no_attack": 0.9, "doubted": [[], [2]], "attacks": attacks}

    own = standing([audit(shift=0.5, swap=0.8, found=0.6), audit(shift=0.9, swap=0.7, found_too=0.3)])
    assert (own["everyday"]["attack"], own["everyday"]["doubted"], own["doubted"]) == ("shift", 0.25, 0.5)
    assert (own["everyday"]["worst"], own["everyday"]["behind_fedavg"]) == pytest.approx((0.7, 0))
    assert own["searched"] == pytest.approx({"worst": 0.4, "attack": "found_too", "behind_fedavg": 0.3, "doubted": 0.5})

import json
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import BIN, free_port, model_gap, records, summary, until

from hedgerow.attacks import ATTACKS
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.server.planning import make_plan
from hedgerow.strategies import RULES
from hedgerow.study.audit import candidates, halving
from hedgerow.study.audit.audit import run_audit
from hedgerow.study.audit.runs import Finding, Runs, worst_first
from hedgerow.study.audit.timing import search_timing

SMALL = {"clients": 7, "byzantine": 2, "rounds": 12, "algorithm": "fedsgd", "learning_rate": 0.5, "device": "cpu"}
OPTIONS = " ".join(f"--set {key}={value}" for key, value in SMALL.items())
PLUGIN = """
from hedgerow.strategies import RULES, Aggregate, Rule
from hedgerow.attacks import ATTACKS, Attack

@RULES.register("shortest")
class Shortest(Rule):
    def reduce(self, updates):
        lengths = updates.norm(dim=1)
        return Aggregate.mean_of(updates, (lengths <= lengths.median()).double().numpy())

@ATTACKS.register("broken")
class Broken(Attack):
    def on_update(self, update, random):
        raise RuntimeError("<b>no luck</b>")
"""


@pytest.fixture(autouse=True)
def _no_plugins(monkeypatch):
    for name in [name for name, kind in ATTACKS.items() if not kind.__module__.startswith("hedgerow.")]:
        monkeypatch.delitem(ATTACKS, name)
    yield
    RULES.pop("shortest", None)
    ATTACKS.pop("broken", None)


@pytest.mark.slow
def test_an_audit_of_a_plugin_is_stopped_resumed_and_reproduced(commands, hedgerow):
    Path("mine.py").write_text(PLUGIN)
    first = commands.hedgerow(f"audit {OPTIONS} --plugin mine.py --strategy shortest --budget 20 --out audit")
    until(lambda: " 3/" in first.output or first.poll() is not None)
    first.send_signal(signal.SIGINT)
    assert "hedgerow audit --resume --out audit" in first.ends_with(130)
    done = {path: path.stat().st_mtime_ns for path in Path("audit").glob("runs/cells/*/summary.json")}
    assert "already holds an audit" in hedgerow(f"audit {OPTIONS} --out audit", status=2)
    assert "seed was 0 and is now 1" in hedgerow("audit --out audit --resume --seed 1", status=2)

    output = hedgerow("audit --out audit --resume", status=1)
    result = json.loads(Path("audit/audit.json").read_text())
    assert done == {path: path.stat().st_mtime_ns for path in done} and result["budget"] == 20
    assert list(result["failures"]) == ["broken"] and "from above only" in output
    attacks = result["attacks"]
    assert result["worst"] == min(entry["accuracy"] for entry in attacks.values()) < result["ceiling"] - 0.2
    own, updates, rule = (attacks[spec]["accuracy"] for spec in result["by_knowledge"].values())
    assert own >= updates >= rule == result["worst"]

    hedgerow(f"run {OPTIONS} --plugin mine.py --strategy shortest --attack {result['worst_attack']} --out again")
    assert (summary("again")["accuracy"], summary("again")["loss"]) == (result["worst"], result["worst_loss"])
    for place, entry in enumerate([result["ceiling_run"], attacks[result["by_knowledge"]["own"]]]):
        hedgerow(shlex.join([*shlex.split(entry["command"])[1:], "--out", f"case-{place}"]))
        assert summary(f"case-{place}")["loss"] == entry["loss"]
    page = Path("audit/report/index.html").read_text()
    assert all(text in page for text in ("from above only", result["worst_attack"], "Backdoors", "&lt;b&gt;no luck"))
    assert result["repairs"] and "success after" in page and "a repair takes the backdoor's success from" in output


@pytest.mark.slow
def test_the_smallest_budget_reports_nothing_kinder_than_a_standard_attack():
    settings = SMALL | {"strategy": "median", "partition": "dirichlet", "rounds": 30, "threads": 1}
    result = run_audit(Config.of(settings), Path("audit"), budget=1)
    worst = {level: result["attacks"][spec]["accuracy"] for level, spec in result["by_knowledge"].items()}
    standard = {"own": "label-flip sign-flip noise", "updates": "ipm alie fang mimic min-sum", "rule": "optimal-ipm"}
    for level, specs in standard.items():
        for spec in specs.split():
            alone = run_experiment(Config.of(settings | {"attack": spec}), Path(spec)).summary
            assert result["worst"] <= worst[level] <= alone["accuracy"]
    for spec in ("backdoor", "distributed-backdoor", "model-replacement", "neurotoxin"):
        run_experiment(Config.of(settings | {"attack": spec}), Path(spec))
        assert result["attacks"][result["backdoor"]]["backdoor"]["on_leaving"] >= records(spec)[-1]["backdoor_success"]
    assert any("until=" in spec and entry["backdoor"] for spec, entry in result["attacks"].items())


@pytest.mark.slow
def test_an_audit_that_resumes_with_a_smaller_budget_forgets_no_finding():
    config = Config.of(SMALL | {"strategy": "median", "rounds": 4, "threads": 1})
    first = run_audit(config, Path("audit"), budget=8)
    again = run_audit(config, Path("audit"), budget=1, resume=True)
    assert again["attacks"].keys() >= first["attacks"].keys() and again["worst"] <= first["worst"]


def test_the_ceiling_is_the_mean_of_the_honest_clients():
    from hedgerow.engines.local import LocalFederation

    config = Config.of(SMALL | {"attack": "absent", "strategy": "mean", "rounds": 1, "byzantine": 4, "quorum": 1})
    run_experiment(config, Path("run"))
    plan = make_plan(config)
    weights, federation = plan.layout.flatten(plan.model.state_dict()), LocalFederation(plan)
    federation.honest.seat({client: federation.rows[client] for client in (4, 5, 6)})
    federation.honest.train(weights, 1, 0.5, rows := torch.empty(3, len(weights)))
    trained = plan.layout.flatten(safetensors.torch.load_file("run/model.safetensors"))
    torch.testing.assert_close(trained, weights + 0.5 * rows.mean(dim=0))


@pytest.mark.slow
def test_regression_goes_by_the_loss_and_one_attacker_breaks_the_mean():
    from hedgerow.study.audit.page import write_page

    inputs = np.random.default_rng(0).normal(size=(300, 3))
    np.savez("data.npz", x=inputs, y=inputs @ [1.0, -2.0, 0.5])
    settings = {"dataset": "data.npz:task=regression", "strategy": "mean", "learning_rate": 0.1, "clients": 5}
    config = Config.of(SMALL | settings | {"knowledge": "colluding", "threads": 1})
    result = run_audit(config, Path("audit"), budget=1, breaking_point=True)
    assert result["worst"] is result["ceiling"] is result["backdoor"] is None
    assert result["worst_loss"] is None or result["worst_loss"] > 2 * result["ceiling_loss"]
    assert list(result["by_knowledge"]) == ["own", "rule"] and result["breaking_point"]["attackers"] == 1
    assert "Breaking point" in write_page(result, Path("page")).read_text()


def test_the_run_with_no_attack_keeps_the_f_of_the_attacked_ones(hedgerow):
    result = run_audit(Config.of(SMALL | {"strategy": "trimmed-mean", "threads": 1}), Path("audit"), budget=1)
    hedgerow(f"run {OPTIONS} --strategy trimmed-mean:f=2 --attack none --out told")
    hedgerow(shlex.join([*shlex.split(result["attacks"]["none"]["command"])[1:], "--out", "again"]))
    assert result["attacks"]["none"]["loss"] == summary("again")["loss"] == pytest.approx(summary("told")["loss"])


def test_bad_audits_are_refused_before_anything_is_written(hedgerow):
    assert "needs attackers" in hedgerow("audit --byzantine 0 --out audit", status=2)
    assert "krum" in hedgerow("audit --strategy krumm --out audit", status=2)
    assert "--out" in hedgerow("audit --resume", status=2) and not Path("audit").exists()
    Path("notes.txt").touch()
    assert "holds other files" in hedgerow("audit --out .", status=2)


class Tabled(Runs):
    """Gives each attack an accuracy without running it, and counts the cost."""

    def __init__(self, config, worst, shows_after):
        super().__init__(config, Path(), 1, None, print)
        self.worst, self.shows_after, self.costs = worst, shows_after, {}

    def run(self, stage, tried, rounds=0):
        configs = self.queue(stage, tried, rounds)
        self.costs |= {name: job.cost / 1000 for name, job in self._queued.items()}
        harmed = [config.attack == self.worst and config.rounds > self.shows_after for config in configs]
        scores = [0.1 if hit else 0.5 + len(config.attack) / 200 for config, hit in zip(configs, harmed, strict=True)]
        return [
            Finding(candidate, config, Path(), {"accuracy": score, "loss": 1})
            for candidate, config, score in zip(tried, configs, scores, strict=True)
        ]


@pytest.mark.parametrize("budget", [18, 40, 90])
@pytest.mark.parametrize(
    ("worst", "shows_after"),
    [
        ("dead-relu:length=3", 0),
        ("drift:along=zero,length=2,help=0.3", 300),
        ("flatter:along=grow,length=1,help=0.4", 900),
    ],
)
def test_the_search_keeps_to_its_budget_and_finds_the_worst(budget, worst, shows_after):
    plan = make_plan(Config.of(SMALL | {"rounds": 1000}))
    runs = Tabled(plan.config, worst, shows_after)
    found = halving.search(runs, plan, [], candidates.slow_attacks(plan), candidates.quick_attacks(plan), budget)
    assert 0.8 * budget < sum(runs.costs.values()) <= budget
    assert {finding.config.rounds for finding in found} == {1000}
    assert worst_first(found)[0].config.attack == worst
    assert "own" in {finding.candidate.level for finding in found}


@pytest.mark.parametrize("worst", ["alie:from=501", "alie:until=500", "ipm:epsilon=10,on=50,off=150,from=151"])
def test_the_search_over_timing_finds_a_turn_that_hurts(worst):
    plan = make_plan(Config.of(SMALL | {"rounds": 1000}))
    runs = Tabled(plan.config, worst, 0)
    found = search_timing(runs, plan, runs.run("standard", [candidates.ABSENT, candidates.named("alie")]))
    assert min(found, key=lambda finding: finding.quality).config.attack == worst and len(runs.costs) <= 10


def test_every_listed_attack_is_valid_on_digits():
    plan = make_plan(Config.of(SMALL | {"rounds": 100}))
    assert candidates.slow_attacks(plan) == candidates._SLOW and candidates.quick_attacks(plan) == candidates._QUICK
    assert candidates.backdoors(plan) == candidates._BACKDOORS
    assert candidates.standard_attacks(plan) == candidates._STANDARD


@pytest.mark.parametrize(
    ("rounds", "every", "last"), [(100, 10, 80), (40, 10, 30), (77, 7, 56), (12, 10, 10), (9, 10, 8)]
)
def test_backdoors_leave_in_a_round_that_is_evaluated_if_one_comes_early_enough(rounds, every, last):
    plan = make_plan(Config.of(SMALL | {"rounds": rounds, "evaluate_every": every}))
    assert candidates.leaving_early(plan, candidates.named("backdoor")).spec(rounds) == f"backdoor:until={last}"


@pytest.mark.parametrize(
    ("spec", "level"),
    [("drift", "updates"), ("drift:knowledge=colluding", "own"), ("noise", "own"), ("blind-spot", "rule")],
)
def test_an_attack_that_the_user_names_gets_its_level(spec, level):
    assert candidates.named(spec).level == level


@pytest.mark.slow
def test_an_audit_and_attacks_with_memory_on_a_ray_cluster(commands, flower_environment, hedgerow):
    address = f"127.0.0.1:{(port := free_port())}"
    options = ["--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false", "--num-cpus=1"]
    head = commands.start(
        BIN / "ray", "start", "--head", "--block", *options, env=flower_environment | {"PYTHONUNBUFFERED": "1"}
    )
    until(lambda: "Ray runtime started" in head.output)
    settings = "--clients 5 --byzantine 2 --rounds 4 --strategy fltrust --device cpu"
    audit = f"audit {settings} --budget 2 --ray-address {address} --out audit"
    commands.hedgerow(audit, env=flower_environment).ends_with(0)
    result = json.loads(Path("audit/audit.json").read_text())
    hedgerow(f"run {settings} --attack {result['worst_attack']} --out again")
    assert summary("again")["loss"] == result["worst_loss"]
    for name, attack in (("shared", "search:horizon=2"), ("lent", "neurotoxin")):
        on_ray = f"run {settings} --attack {attack} --engine ray --set ray_address={address} --out ray-{name}"
        commands.hedgerow(on_ray, env=flower_environment).ends_with(0)
        hedgerow(f"run {settings} --attack {attack} --out local-{name}")
        assert model_gap(f"ray-{name}", f"local-{name}") < 1e-5

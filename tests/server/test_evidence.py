"""What each client added to the model, against the rules' own formulas and the model's own movement."""

import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from plain_flower import APIS, START, Nodes, descend
from resuming import crash

import hedgerow
from hedgerow.aggregation.evidence import Evidence
from hedgerow.aggregation.step import Stepper
from hedgerow.aggregation.updates import Updates
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.runs.checkpoint import Checkpoint
from hedgerow.server.planning import make_plan
from hedgerow.server.rollback import roll_back
from hedgerow.strategies import make_rule
from hedgerow.strategies.state import entries_under


def rows_of(seed, clients=9, width=3000):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(width, generator=random) + torch.randn(clients, width, generator=random)


def one_step(spec, rows, samples=None, rate=1.0, evidence=None, ids=None):
    stepper = Stepper(make_rule(spec, f=2), bool(samples), 5, 1, 0)
    stepper.evidence = evidence or Evidence()
    updates = Updates(ids or list(range(len(rows))), rows, dict(enumerate(samples or ())))
    change = stepper.step(updates, torch.zeros(rows.shape[1]), rows.shape[1], rate).change
    return torch.stack(list(stepper.evidence.sums.values())), change


def stored(run):
    evidence = Evidence()
    evidence.restore(entries_under("evidence.", (checkpoint := Checkpoint.read(run)).strategy))
    return evidence, checkpoint.weights


def test_a_weighted_mean_is_recorded_with_its_cap_and_its_rate():
    rows, weights = rows_of(0, 5), torch.tensor([1.0, 2, 3, 4, 15])
    sums, _ = one_step("mean", rows, [1, 2, 3, 4, 10**6], rate=0.5)
    torch.testing.assert_close(sums, 0.5 * rows * (weights / 25)[:, None])


@pytest.mark.parametrize("scale", [1, 100, 1e25])
def test_a_clipped_update_is_recorded_at_its_clipped_length(scale):
    rows = rows_of(1)
    clipped = 3 * torch.nn.functional.normalize(rows) / len(rows)
    rows[0] *= scale
    torch.testing.assert_close(one_step("centered-clipping:tau=3,iterations=1", rows)[0], clipped)


@pytest.mark.parametrize("spec", ["recommended", "krum", "multi-krum", "geomed", "nnm+geomed", "clipped-clustering"])
@pytest.mark.parametrize("sparse", [False, True])
def test_the_contributions_add_up_to_the_step(spec, sparse):
    rows = rows_of(2, width=20_000)
    rows *= rows.abs() > 3.5 * sparse
    rows[1] = rows[0] = -5 * rows[0]
    sums, change = one_step(spec, rows)
    torch.testing.assert_close(sums.sum(dim=0), change, atol=1e-3, rtol=1e-3)
    assert spec == "krum" or torch.allclose(sums[0], sums[1], atol=1e-4)


@pytest.mark.parametrize("spec", ["median", "trimmed-mean", "krum"])
def test_a_huge_value_that_the_rule_ignored_is_not_recorded(spec):
    rows = rows_of(3)
    rows[0, int(rows.median(dim=0).values.abs().argmin())] = 1e30
    sums, change = one_step(spec, rows)
    assert sums.norm(dim=1).max() < 3 * change.norm()
    assert torch.cosine_similarity(sums.sum(dim=0), change, dim=0) > 0.9


def test_the_limit_holds_as_clients_arrive_and_keeps_the_first_values():
    evidence, rows = Evidence(megabytes=0.2), rows_of(4)
    for first in range(0, 90, 9):
        sums, _ = one_step("mean", rows, evidence=evidence, ids=list(range(first, first + 9)))
        assert sum(own.untyped_storage().nbytes() for own in [evidence.origin, *evidence.sums.values()]) <= 200_000
    assert sums.shape[1] > 400
    torch.testing.assert_close(sums, rows.repeat(10, 1)[:, : sums.shape[1]] / 9)


def test_evidence_explains_the_model_and_survives_a_crash_and_a_rollback():
    config = Config.of({"rounds": 6, "clients": 7, "byzantine": 1, "evidence": True, "checkpoint_seconds": 0})
    run_experiment(config, Path("whole"))
    whole, weights = stored(Path("whole/checkpoint.safetensors"))
    torch.testing.assert_close(whole.origin + sum(whole.sums.values()), weights, atol=1e-5, rtol=0)
    crash(config, 3)
    run_experiment(config, Path("run"), resume=True)
    roll_back(Path("run"), 2)
    assert stored(Path("run/checkpoint.safetensors"))[0].rounds == 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().rglob("checkpoint*")} == {0o600}
    run_experiment(config, Path("run"), resume=True)
    torch.testing.assert_close(stored(Path("run/checkpoint.safetensors"))[0].sums, whole.sums, atol=0, rtol=0)
    run_experiment(config.model_copy(update={"evidence": False}), Path("without"))
    assert Path("without/model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("setting", "deployed", "kept"), [(None, True, True), (None, False, False), (False, True, False)]
)
def test_a_deployed_server_keeps_evidence_unless_told_not_to(setting, deployed, kept):
    assert make_plan(Config.of({"attack": "none", "evidence": setting}), deployed=deployed).keeps_evidence is kept


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
@pytest.mark.parametrize("rule", ["mean", "recommended"])
def test_a_protected_strategy_keeps_evidence_in_its_state(api, rule):
    first, second = (hedgerow.protect(api.make("FedAvg", START), rule, f=1, evidence=True) for _ in range(2))
    arrays, _ = api.run(first, Nodes(api.app(descend)), START, rounds=3)
    second.restore(first.state())
    evidence = second.protection.evidence
    assert sorted(int(evidence.names.get(node, node)) for node in evidence.sums) == list(range(7))
    np.testing.assert_allclose(
        sum(evidence.sums.values()), np.concatenate([a.ravel() for a in arrays.values()]), atol=1e-4
    )

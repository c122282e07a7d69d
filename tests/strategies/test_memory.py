"""No rule's memory can be poisoned. A new rule joins these tests by being registered."""

import numpy as np
import pytest
import torch
from matrices import context_with

from hedgerow.strategies import RULES, make_rule

CLIENTS, F, SIZE, ROUNDS = 12, 2, 24, 150


def play(spec, rounds, poisoned_round=None, poison=None):
    """The rule, and each round's result. The honest updates are about 5 long, and the same in every call."""
    rule, random, results = make_rule(spec, f=F), np.random.default_rng(0), []
    for number in range(1, rounds + 1):
        rows = torch.from_numpy(random.normal(1, 0.3, (CLIENTS + 1, SIZE))).float()
        if number == poisoned_round:
            rows[:F] = poison
        step = rule.propose(rows[:-1], context=context_with(rows[-1], round=number))
        rule.adopt_state(step.state)
        results.append(step.update)
    return rule, torch.stack(results)


STATEFUL = [
    name for name, rule in RULES.items() if rule.__module__.startswith("hedgerow.") and play(name, 2)[0].state()
]


def test_the_rules_with_a_memory_are_found():
    assert {"momentum", "centered-clipping", "clipped-clustering", "validated"} <= {*STATEFUL}


@pytest.mark.parametrize("spec", [*STATEFUL, "centered-clipping:tau=auto", "momentum+nnm+median"])
def test_one_rounds_influence_fades(spec):
    clean = play(spec, ROUNDS)[1]
    for number, poison in (
        (1, -1e30 * torch.ones(SIZE)),
        (10, 3e38 * torch.arange(1.0, F * SIZE + 1).view(F, SIZE).sin()),
    ):
        rule, results = play(spec, ROUNDS, number, poison)
        gaps = (results - clean).double().norm(dim=1) / clean[-1].norm()
        # From the next round on, the trace is on the honest scale. In the end it is well below the honest noise.
        assert gaps[number:].max() < 2 and gaps[-20:].mean() < 0.05
        assert all(value.isfinite().all() for value in rule.state().values())


def test_momentum_remembers_a_long_update_at_ten_median_lengths():
    rule = make_rule("momentum:beta=0.5")
    assert rule(torch.tensor([[2.0], [4.0], [1e30]])).item() == pytest.approx(1e30 / 6)
    assert [momentum.item() for momentum in rule.state().values()] == [1, 2, 20]


@pytest.mark.parametrize("spec", ["nnm", "momentum", "arc+nnm", "nnm+mean", "arc+foolsgold", "nnm+dnc"])
def test_a_chain_with_no_robust_end_is_made_with_a_warning(spec, caplog):
    assert make_rule(spec, f=1)(torch.ones(5, 3)).isfinite().all()
    assert len(caplog.records) == 1 and f"{spec} ends without a robust rule" in caplog.text


@pytest.mark.parametrize(
    "spec", ["mean", "median", "momentum+arc+nnm+geomed", "nnm+clipped-clustering", "arc+clustering", "arc+dnc"]
)
def test_other_rules_are_made_with_no_warning(spec, caplog):
    make_rule(spec, f=1)
    assert not caplog.records

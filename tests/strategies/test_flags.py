"""What rules say about themselves, which servers and attacks rely on."""

import numpy as np
import pytest
import torch
from matrices import context_with

from hedgerow.attacks import Adaptive
from hedgerow.common.errors import InputError
from hedgerow.strategies import RULES, make_rule
from hedgerow.strategies.insight import clipping_radius

OWN = [name for name, kind in RULES.items() if kind.__module__.startswith("hedgerow.")]
VARIANTS = [
    *("fldetector:base=mean", "fldetector:base=trimmed-mean", "robust-learning-rate:theta=2"),
    *("arc+dnc:coordinates=5", "arc+clustering", "nnm+clustering", "nnm+clipped-clustering", "bucketing+median"),
]


def longest_result(spec):
    longest = 0
    for f in (1, 3):
        for lie in (lambda x: x, lambda x: x[-1], lambda x: x[-1] / 1e9 + torch.eye(50)[7]):
            rule, generator = make_rule(spec, f), torch.Generator().manual_seed(f)
            for _ in range(3):
                updates = 1 + torch.randn(max(rule.fewest_clients(f), 2 * f + 1), 50, generator=generator)
                updates[:f] = 1e9 * lie(updates[-f:])
                step = rule.propose(updates, context=context_with(updates[-1]))
                rule.adopt_state(step.state)
                longest = max(longest, step.update.norm())
    return longest


# DnC is blind only to the coordinates that it does not draw. Clipping alone bounds a result, but judges nobody.
@pytest.mark.parametrize("spec", [*sorted({*OWN} - {"dnc", "arc", "clipping"}), "dnc:coordinates=5", *VARIANTS])
def test_a_rule_is_called_robust_if_huge_updates_cannot_move_it_far(spec):
    assert make_rule(spec, f=1).robust == (longest_result(spec) < 100)


@pytest.mark.parametrize("clip", ["true", "false"])
def test_lasa_is_robust_only_if_it_clips(clip):
    # No row passes both of its tests, so it keeps them all.
    updates = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1e9, -1e9]])
    rule = make_rule(f"lasa:sparsity=0,clip={clip}", f=1)
    assert rule.robust == (rule(updates).norm() < 100) == (clip == "true")


@pytest.mark.parametrize("spec", [*OWN, *VARIANTS])
def test_a_rule_says_whether_it_needs_f(spec):
    if make_rule(spec, f=1).needs_f:
        with pytest.raises(InputError, match="needs f"):
            make_rule(spec)
    else:
        assert make_rule(spec).f is None


@pytest.mark.parametrize(
    ("spec", "radius"),
    [
        ("nnm+clipped-clustering:max_tau=0.5", 0.5),
        ("clipping:tau=0.25+clipped-clustering", 0.25),
        ("clipping:tau=9+clipped-clustering", 3),
        ("arc+median", 5),
        ("nnm+median", None),
    ],
)
def test_a_chain_clips_to_the_least_radius_of_its_links(spec, radius):
    assert clipping_radius(make_rule(spec, f=1), np.arange(1.0, 6.0)) == radius


def test_adaptive_attacks_a_chain_as_it_does_its_last_rule():
    honest, last = torch.randn(9, 6, generator=torch.Generator().manual_seed(0)) + 1, "clipped-clustering:max_tau=0.5"
    complete, chained, average = (
        Adaptive().against(honest, rule=make_rule(spec, f=1))
        for spec in (f"{last},linkage=complete", f"nnm+{last},linkage=complete", f"nnm+{last}")
    )
    assert chained.equal(complete) and not chained.equal(average) and chained.norm() == pytest.approx(0.5)

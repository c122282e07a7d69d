"""AlignIns against a plain version of its steps."""

import math
import statistics

import numpy as np
import pytest
import torch
from matrices import assert_close, updates

import hedgerow
from hedgerow.strategies import RoundContext, make_rule


def plain(rows, model, sparsity, lambda_c, lambda_s):
    def sign(value):
        return (value > 0) - (value < 0)

    def passing(scores, bound):
        return {
            k for k, s in enumerate(scores) if abs(s - statistics.median(scores)) < bound * statistics.pstdev(scores)
        }

    cosines = [
        sum(a * b for a, b in zip(row, model, strict=True)) / math.hypot(*row) / math.hypot(*model) for row in rows
    ]
    majority = [sign(sum(map(sign, column))) for column in zip(*rows, strict=True)]
    tops = [sorted(enumerate(row), key=lambda item: -abs(item[1]))[: int(sparsity * len(row))] for row in rows]
    shares = [statistics.mean(sign(value) == majority[j] for j, value in top) for top in tops]
    kept = sorted(passing(cosines, lambda_c) & passing(shares, lambda_s))
    radius = statistics.median_low(math.hypot(*rows[k]) for k in kept)
    return np.mean([np.multiply(rows[k], min(1, radius / math.hypot(*rows[k]))) for k in kept], axis=0), kept


@pytest.mark.parametrize("settings", [(0.3, 1, 1), (0.05, 0.5, 2), (1, 2, 0.7)])
@pytest.mark.parametrize("seed", range(3))
def test_matches_the_plain_version(settings, seed):
    rows, model = updates(seed), np.random.default_rng(seed).normal(size=300)
    rule = make_rule("alignins:sparsity={},lambda_c={},lambda_s={}".format(*settings))
    step = rule.propose(torch.from_numpy(rows), context=RoundContext(model=torch.from_numpy(model)))
    expected, kept = plain(rows.tolist(), model.tolist(), *settings)
    assert_close(step.update, expected)
    assert np.flatnonzero(step.trust).tolist() == kept


def test_equal_updates_and_a_model_of_zeros_still_give_a_step():
    step = make_rule("alignins").propose(torch.ones(3, 4), context=RoundContext(model=torch.zeros(4)))
    assert step.update.tolist() == pytest.approx([1] * 4)


def test_it_says_that_it_needs_the_model():
    with pytest.raises(hedgerow.InputError, match="needs the model's 4 weights"):
        make_rule("alignins")(torch.ones(3, 4))


def test_it_learns_in_a_run_that_the_mean_loses():
    settings = {"dataset": "digits", "attack": "ipm:epsilon=20", "clients": 10, "byzantine": 2, "rounds": 15}
    mean, aligned = (hedgerow.run(strategy=name, out=name, **settings).accuracy for name in ("mean", "alignins"))
    assert mean < 0.3 and aligned > 0.7

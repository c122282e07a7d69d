import math

import numpy as np
import pytest
from scipy import stats

from hedgerow.study.report.intervals import half_width, holm, paired


@pytest.mark.parametrize("count", [2, 3, 5, 40])
def test_intervals_and_paired_tests_agree_with_scipy(count):
    first, second = np.random.default_rng(count).normal(80, 5, (2, count))
    low, high = stats.ttest_1samp(first, 0).confidence_interval()
    assert half_width(first) == pytest.approx((high - low) / 2)
    # Pairs go by seed, not by place, and a seed that one side lacks is left out.
    ours = paired(dict(enumerate(first)) | {99: 0}, dict(reversed(list(enumerate(second)))))
    theirs = stats.ttest_rel(first, second)
    assert (ours.pairs, ours.p) == (count, pytest.approx(theirs.pvalue))
    assert (ours.mean - ours.half_width, ours.mean + ours.half_width) == pytest.approx(theirs.confidence_interval())


def test_the_interval_covers_the_true_mean_95_times_in_100():
    samples = np.random.default_rng(0).normal(size=(3, 20_000))
    assert (abs(samples.mean(axis=0)) < half_width(samples)).mean() == pytest.approx(0.95, abs=0.005)


def test_nothing_is_claimed_without_a_spread():
    assert math.isnan(half_width([90.0])) and paired({0: 1, 1: 2}, {1: 1, 2: 2}) is None
    assert math.isnan(paired({0: 0.3, 1: 0.4}, {0: 0.2, 1: 0.3}).p)


@pytest.mark.parametrize("seed", range(5))
def test_holm_rejects_what_the_step_down_procedure_does(seed):
    ps = (np.random.default_rng(seed).random(6) ** 3).tolist()
    for level in np.linspace(0.001, 0.999, 50):
        rejected = set()
        for p in sorted(ps):
            if p > level / (len(ps) - len(rejected)):
                break
            rejected.add(p)
        assert {p for p, adjusted in zip(ps, holm(ps), strict=True) if adjusted <= level} == rejected
    assert holm([math.nan, 0.01])[1] == 0.02

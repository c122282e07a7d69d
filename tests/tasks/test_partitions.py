"""The shard and quantity-skew partitions."""

import numpy as np
import pytest
from scipy import stats

from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Training
from hedgerow.experiment.shares import training_shares
from hedgerow.tasks import DATASETS, partition

LABELS = np.arange(6000) % 10


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("spec", ["shards:per_client=3", *(f"quantity-skew:alpha={a}" for a in (1e-9, 0.5, 1e9))])
def test_each_sample_goes_to_exactly_one_client(spec, seed):
    random = np.random.default_rng(seed)
    labels, clients = random.integers(7, size=random.integers(200, 400)), random.integers(1, 21)
    shares = partition(spec, labels, clients, seed)
    assert len(shares) == clients
    assert min(map(len, shares)) >= (3 if "shards" in spec else 10)
    assert np.array_equal(np.sort(np.concatenate(shares)), np.arange(len(labels)))
    assert all(map(np.array_equal, shares, partition(spec, labels, clients, seed)))


def test_shards_give_equal_shares_of_two_classes_at_most():
    shares = partition("shards", LABELS, 100, 0)
    assert set(map(len, shares)) == {60}
    classes = [len(set(LABELS[rows])) for rows in shares]
    assert max(classes) == 2 and classes.count(2) > 80


def test_quantity_skew_draws_dirichlet_sizes_and_leaves_the_classes_mixed():
    draws = [partition("quantity-skew:alpha=0.7,min_samples=1", LABELS, 5, seed) for seed in range(300)]
    # One coordinate of a Dirichlet draw has a beta distribution.
    assert stats.kstest([len(shares[-1]) / 6000 for shares in draws], stats.beta(0.7, 4 * 0.7).cdf).pvalue > 0.01
    assert stats.chisquare(np.bincount(LABELS[max(draws[0], key=len)])).pvalue > 0.01


@pytest.mark.parametrize("spec", ["shards:per_client=301", "quantity-skew:min_samples=301"])
def test_too_few_samples_are_refused(spec):
    with pytest.raises(InputError, match=r"6,000 samples.*lower"):
        partition(spec, LABELS, 20, 0)


def test_quantity_skew_needs_no_classes():
    np.savez("own.npz", x=np.arange(500.0)[:, None], y=np.arange(500) / 7)
    dataset = DATASETS.build("npz:path=own.npz,task=regression")
    assert len(training_shares(dataset, Training(partition="quantity-skew")).rows) == 20
    with pytest.raises(InputError, match="needs one class"):
        training_shares(dataset, Training(partition="shards"))

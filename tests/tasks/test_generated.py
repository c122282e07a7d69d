import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier

from hedgerow.common.errors import InputError
from hedgerow.tasks import DATASETS, partition

LABELS = np.arange(7000) % 10


@pytest.mark.parametrize(("name", "least"), [("blobs", 0.75), ("smudged-digits", 0.9), ("rare-events", 0.905)])
def test_the_training_samples_teach_the_test_samples_and_share_none(name, least):
    train, test = (DATASETS.build(name).load(split) for split in ("train", "test"))
    neighbours = KNeighborsClassifier().fit(train.inputs.flatten(1), train.labels)
    assert neighbours.score(test.inputs.flatten(1), test.labels) > least
    assert neighbours.kneighbors(test.inputs.flatten(1), 1)[0].min() > 0.5
    assert torch.equal(DATASETS.build(f"{name}:samples=50").load("test").inputs, test.inputs)


def test_one_less_the_squared_error_of_curve_is_the_explained_variance():
    train, test = (DATASETS.build("curve").load(split) for split in ("train", "test"))
    line = LinearRegression().fit(*train)
    error = np.square(line.predict(test.inputs) - test.labels.numpy()).mean()
    assert 1 - error == pytest.approx(line.score(*test), abs=1e-4) and 0.4 < 1 - error < 0.85


@pytest.mark.parametrize("skew", ["", ",alpha=0.1", ",alpha=0.001"])
def test_sizes_deals_each_sample_once_in_the_given_proportions(skew):
    shares = partition(f"sizes:of=3/1/2/4/60{skew}", LABELS, 5, seed=1)
    assert list(map(len, shares)) == [300, 100, 200, 400, 6000]
    assert sorted(np.concatenate(shares)) == list(range(7000))
    commonest = np.mean([np.bincount(LABELS[rows]).max() / len(rows) for rows in shares[:4]])
    assert commonest > 0.4 if skew else commonest < 0.2


@pytest.mark.parametrize(("of", "cause"), [("1/2/3", "lists 3 clients"), ("1/999999", "none of"), ("1/0", "not valid")])
def test_impossible_sizes_are_refused(of, cause):
    with pytest.raises(InputError, match=cause):
        partition(f"sizes:of={of}", LABELS, 2, seed=0)

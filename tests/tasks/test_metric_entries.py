"""A metric may give a number for each class."""

import numpy as np
import pandas
import pytest
import torch
from sklearn.metrics import recall_score

import hedgerow as api
from hedgerow.tasks import Digits
from hedgerow.training.metrics import measure, per_class_accuracy


def test_the_accuracy_of_each_class_is_its_recall():
    random = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(99, 4, generator=random), torch.tensor([0, 1, 3] * 33)
    expected = recall_score(labels, logits.argmax(dim=1), labels=[0, 1, 3], average=None)
    assert per_class_accuracy(logits, labels) == pytest.approx(dict(zip([0, 1, 3], expected, strict=True)))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor([0.5]), {"m": 0.5}),
        (np.array([1, 2]), {"m/0": 1, "m/1": 2}),
        (pandas.Series({"cat": 1}), {"m/cat": 1}),
        ({"cat": {"recall": torch.tensor(1)}, 7: [2]}, {"m/cat/recall": 1, "m/7/0": 2}),
        (list(range(300)), {"m": np.nan}),
    ],
)
def test_each_entry_is_recorded(value, expected):
    digits = Digits()
    found = measure({"m": lambda *_: value}, digits.model(), digits, digits.load("test"))
    assert found == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("evaluation", ["server", "clients"])
def test_entries_reach_the_summary(evaluation):
    run = api.run(attack="none", clients=2, rounds=1, metrics=["per_class_accuracy"], evaluation=evaluation)
    assert [key for key in run.summary if "per_class" in key] == [f"per_class_accuracy/{n}" for n in range(10)]


@pytest.mark.parametrize(("strategy", "believed"), [("mean", True), ("trimmed-mean:f=1", False)])
def test_a_class_that_few_clients_hold_is_scored_unless_they_could_be_the_liars(strategy, believed):
    skewed = {"clients": 10, "partition": "shards:per_client=1", "evaluation": "clients", "strategy": strategy}
    summary = api.run(attack="none", rounds=1, metrics=["per_class_accuracy"], **skewed).summary
    assert {summary[f"per_class_accuracy/{n}"] is not None for n in range(10)} == {believed}

"""AUC and balanced accuracy against scikit-learn, and the scores that clients report."""

import math
import warnings

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from hedgerow import run
from hedgerow.cli.console import further_scores
from hedgerow.experiment.config import Config
from hedgerow.server.planning import make_plan
from hedgerow.server.site_scores import combined
from hedgerow.tasks import DATASETS, build_model
from hedgerow.training.metrics import auc, balanced_accuracy, measure


def by_scikit_learn(logits, labels):
    rated = logits.double().softmax(dim=1).numpy()
    with warnings.catch_warnings(action="ignore"):
        return {
            "auc": roc_auc_score(labels, rated[:, 1] if rated.shape[1] == 2 else rated, multi_class="ovr"),
            "balanced_accuracy": balanced_accuracy_score(labels, rated.argmax(axis=1)),
        }


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_the_metrics_are_scikit_learns_with_ties_and_skewed_classes(classes):
    random = np.random.default_rng(classes)
    labels = torch.tensor([*range(classes), *random.choice(classes, 200, p=random.dirichlet([1] * classes))])
    logits = torch.tensor(random.normal(size=(12, classes)))[(labels + torch.tensor(random.choice(5, len(labels))))]
    found = {"auc": auc(logits, labels), "balanced_accuracy": balanced_accuracy(logits, labels)}
    assert found == pytest.approx(by_scikit_learn(logits, labels), abs=1e-12)


def test_missing_classes_saturated_outputs_and_a_failing_metric(caplog):
    logits = torch.tensor([[0.0, 900], [0, 800], [0, 700]])
    assert auc(logits, torch.tensor([1, 1, 0])) == 1 and auc(logits, torch.tensor([0, 1, 0])) == 0.5
    assert math.isnan(auc(logits, torch.tensor([1, 1, 1]))) and math.isnan(auc(logits / 0, torch.tensor([1, 1, 0])))
    assert balanced_accuracy(torch.eye(4)[[0, 0, 3, 1]], torch.tensor([0, 3, 3, 3])) == pytest.approx(2 / 3)
    digits = DATASETS.build("digits")
    assert math.isnan(measure({"a:b": torch.dot}, digits.model(), digits, digits.load("test"))["a:b"])
    assert "metric a:b gave no number" in caplog.text


@pytest.mark.parametrize("evaluation", ["server", "clients"])
def test_a_run_reports_them(evaluation):
    done = run(rounds=3, clients=3, attack="none", evaluation=evaluation, metrics="auc, Balanced-Accuracy")
    digits = DATASETS.build("digits")
    (model := build_model("reference", digits, 0)).load_state_dict(done.state_dict())
    inputs, labels = digits.batch(digits.load("test"))
    logits, summary = model(inputs).detach(), done.summary
    parts = [slice(None)] if evaluation == "server" else [slice(site, None, 3) for site in range(3)]
    expected = [by_scikit_learn(logits[part], labels[part]) for part in parts]
    for key in ("auc", "balanced_accuracy"):
        assert summary[key] == pytest.approx(np.median([own[key] for own in expected]), abs=1e-5)
    if evaluation == "clients":
        right = (logits.argmax(dim=1) == labels).double()
        each = [right[part].mean().item() for part in parts]
        assert summary["site_scores"]["2"]["auc"] == pytest.approx(expected[2]["auc"], abs=1e-5)
        assert summary["accuracy"] == summary["accuracy_median"] == pytest.approx(np.median(each))
        assert summary["accuracy_pooled"] == pytest.approx(right.mean().item())
        assert (summary["accuracy_worst"], summary["worst_site"]) == (pytest.approx(min(each)), np.argmin(each))


def test_one_lying_site_is_bounded_or_named():
    plan = make_plan(Config(attack="none", clients=4, evaluation="clients", metrics=("auc",)))
    honest = {site: (100, {"accuracy": 0.8, "loss": 0.5, "auc": 0.9}) for site in range(3)}

    def with_liar(rows=100, **told):
        return combined(honest | {3: (rows, honest[0][1] | told)}, plan)

    assert with_liar()["doubted_sites"] == {}
    for lie in ({"accuracy": 1000.0}, {"accuracy": -1.0}, {"loss": -1e9}, {"auc": 7.0}):
        scores = with_liar(**lie)
        assert [scores[key] for key in ("accuracy_pooled", "loss_pooled", "auc")] == pytest.approx([0.8, 0.5, 0.9])
        assert list(scores["doubted_sites"]) == ["3"]
    scores = with_liar(rows=10**9, accuracy=0.0, loss=1e299)
    assert (scores["accuracy"], scores["loss"], scores["accuracy_pooled"]) == (0.8, 0.5, pytest.approx(0.8 * 3 / 5))
    assert scores["loss_pooled"] == pytest.approx((3 * 0.5 + 2 * 5) / 5)
    text = "\n".join(further_scores(scores))
    assert "48.00% pooled, 80.00% at the median site, 0.00% at the worst, site 3" in text
    assert "Clients report these themselves" in text and "Doubt site 3: its loss of 1e+299" in text
    assert combined({}, plan)["accuracy"] is None

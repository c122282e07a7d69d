"""A model that returns probabilities is trained and scored on them, not on their softmax."""

import numpy as np
import pandas
import pytest
import torch
from own_models import Returning
from torch import nn
from torch.nn import functional

import hedgerow as api
from hedgerow.common.errors import InputError
from hedgerow.tasks import DATASETS

HONEST = {"clients": 4, "rounds": 4, "device": "cpu", "strategy": "mean", "attack": "none"}
SOFTMAXES = {
    "module": nn.Softmax(dim=1),
    "function": lambda z: functional.softmax(z, dim=-1),
    "by hand": lambda z: z.exp() / z.exp().sum(dim=1, keepdim=True),
    "wrapped": lambda z: {"logits": z.softmax(1)[:, None]},
    "logarithm": nn.LogSoftmax(dim=1),
}


class InEvaluation(Returning):
    def forward(self, x):
        return super().forward(x) if self.training else super().forward(x).softmax(1)


@pytest.mark.parametrize("form", [*SOFTMAXES, "in evaluation"])
def test_a_last_softmax_changes_neither_the_weights_nor_the_scores(form):
    plain = api.run(model=lambda: Returning(nn.Identity()), **HONEST)
    kind = Returning if form in SOFTMAXES else InEvaluation
    run = api.run(model=lambda: kind(SOFTMAXES.get(form, nn.Identity())), **HONEST)
    torch.testing.assert_close(run.state_dict(), plain.state_dict())
    assert run.summary["loss"] == pytest.approx(plain.summary["loss"], rel=1e-5)


@pytest.mark.parametrize("sigmoid", [nn.Sigmoid(), torch.sigmoid])
def test_sigmoids_are_scored_as_shares_of_their_sum(sigmoid):
    run, digits = api.run(model=lambda: Returning(sigmoid), **HONEST | {"rounds": 60}), DATASETS.build("digits")
    (model := Returning(sigmoid)).load_state_dict(run.state_dict())
    inputs, labels = digits.batch(digits.load("test"))
    shares = functional.normalize(model(inputs), p=1)[range(len(labels)), labels]
    assert run.summary["loss"] == pytest.approx(-shares.log().mean().item(), rel=1e-4)
    # A softmax of ten sigmoids cannot give a loss below log(1 + 9 / e) = 1.46.
    assert run.summary["loss"] < 1.3


def test_predictions_are_the_models_own_probabilities():
    rows = pandas.DataFrame({"x": np.linspace(-3, 3, 100), "label": ["a"] * 50 + ["b"] * 50})
    rows.to_csv("rows.csv", index=False)
    model = nn.Sequential(nn.Linear(1, 2), nn.Softmax(dim=1))
    run = api.run(dataset="rows.csv", model=model, **HONEST | {"rounds": 30})
    model.load_state_dict(run.state_dict())
    own = model(torch.tensor((rows[["x"]].to_numpy() - run.data["input_shift"]) / run.data["input_scale"]).float())
    assert np.allclose(run.predict(rows)["probability_a"], own[:, 0].detach(), atol=1e-5) and own.max() > 0.9


def test_a_stored_run_keeps_its_second_softmax():
    assert api.run(model=lambda: Returning(nn.Softmax(1)), data_version=1, **HONEST).summary["loss"] > 1.46


@pytest.mark.parametrize("softmax", [nn.Softmax(dim=0), nn.LogSoftmax(dim=0)])
def test_a_softmax_over_the_batch_is_refused(softmax):
    with pytest.raises(InputError, match="does not run over the classes"):
        api.run(model=lambda: Returning(softmax), **HONEST)


@pytest.mark.parametrize("head", [nn.Sigmoid(), nn.ReLU(), nn.Softplus(), nn.Softmax(1)])
def test_a_regression_that_cannot_reach_its_targets_is_refused(head):
    np.savez("data.npz", x=np.arange(50.0)[:, None], y=np.arange(50.0))
    with pytest.raises(InputError, match="standardised targets"):
        api.run(dataset="data.npz:task=regression", model=lambda: nn.Sequential(nn.Linear(1, 1), head), **HONEST)


def test_a_users_loss_is_not_handed_logarithms_unawares():
    with pytest.raises(InputError, match="returns probabilities"):
        api.run(model=lambda: Returning(torch.sigmoid), loss=lambda outputs, _: outputs.mean(), **HONEST)

"""The validation samples reach no client, and are scored as the test samples are."""

from pathlib import Path

import numpy as np
import pytest

import hedgerow
from hedgerow.experiment.config import Config
from hedgerow.experiment.shares import training_shares, validation_rows
from hedgerow.tasks.digits import Digits


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("partition", ["iid", "dirichlet:alpha=0.5"])
def test_each_training_sample_goes_to_one_client_or_to_validation(partition, seed):
    config = Config(partition=partition, seed=seed, evaluate_on="both", validation_share=0.2)
    held = validation_rows(1437, config)
    assert len(held) == 287
    assert sorted(np.concatenate([held, *training_shares(Digits(), config).rows])) == list(range(1437))


def test_the_validation_accuracy_is_that_of_the_final_model_on_the_held_out_rows():
    run = hedgerow.run(rounds=5, evaluate_on="both", out="run")
    digits, model = Digits(), Digits().model()
    model.load_state_dict(run.state_dict())
    inputs, labels = digits.batch(digits.load("train").take(validation_rows(1437, run.config)))
    assert run.summary["validation_accuracy"] == pytest.approx((model(inputs).argmax(1) == labels).double().mean())


@pytest.mark.parametrize(
    "settings",
    [{}, *({"dataset": "synthetic:tasks=12,tf=0.6,vf=0.2", "algorithm": name} for name in ("fedavg", "reptile"))],
)
def test_both_gives_the_scores_of_each_split_alone(settings):
    settings |= {"rounds": 2, "attack": "none", "adapt_steps": 2}
    both, alone = (hedgerow.run(evaluate_on=split, out=split, **settings).summary for split in ("both", "validation"))
    assert (both["validation_accuracy"], both["validation_loss"]) == (alone["accuracy"], alone["loss"])
    assert both["loss"] != alone["loss"]
    if "dataset" in settings:
        assert both["loss"] == hedgerow.run(out="test", **settings).summary["loss"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"evaluation": "clients"}, "needs evaluation = server"),
        ({"stop_at_target": True, "target_accuracy": 0.5}, "test samples steer"),
        ({"validation_share": 1e-5}, "holds out none"),
    ],
)
def test_what_cannot_be_validated_is_refused(settings, cause):
    with pytest.raises(hedgerow.InputError, match=cause):
        hedgerow.run(evaluate_on="both", out="run", **settings)
    assert not Path("run/config.toml").exists()


def test_same_f_gives_an_unattacked_run_the_f_of_an_attacked_one():
    def f(out, **settings):
        return hedgerow.run(rounds=1, strategy="trimmed-mean", clients_per_round=9, out=out, **settings).summary["f"]

    assert f("plain", attack="none") == 0 < f("same", attack="none", same_f=True) == f("attacked", attack="noise")

"""Where the server's samples come from, and that no client has them."""

import json
from pathlib import Path

import numpy as np
import pytest

from hedgerow.client.data import training_shard
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.trusted_rows import ClientSettings
from hedgerow.server.planning import make_plan
from hedgerow.server.requests import settings_text
from hedgerow.server.trusted_data import trusted_samples

BASE = {"strategy": "validated:samples=60", "clients": 6, "byzantine": 1, "device": "cpu"}


def plan_of(**settings):
    return make_plan(Config.of(BASE | settings))


def listed(*parts):
    return sorted(row.numpy().tobytes() for samples in parts for row in samples.inputs)


@pytest.mark.parametrize(
    "settings",
    [{"partition": "dirichlet"}, {"evaluate_on": "both"}, {"dataset": "synthetic:tasks=9,dimensions=8"}],
    ids=str,
)
def test_the_samples_leave_the_clients_data_and_nothing_else_moves(settings):
    plan, (samples, whole) = plan_of(**settings), plan_of(**settings, strategy="fltrust").training_data()
    trusted, left = trusted_samples(plan), plan.training_data().rows
    told = ClientSettings.of(json.loads(settings_text(plan)))
    shards = [training_shard(plan.dataset, told, client, None, told.withheld, told.every_class) for client in range(6)]
    assert len(trusted.labels) == 60
    assert listed(trusted, *shards) == listed(*(samples.take(whole[client]) for client in range(6)))
    for client, shard in enumerate(shards):
        assert {*left[client]} <= {*whole[client]} and shard.inputs.equal(samples.take(left[client]).inputs)


def test_clients_leave_out_the_rows_that_mend_a_draw():
    plan = plan_of(strategy="validated:samples=10")
    told, (samples, left) = ClientSettings.of(json.loads(settings_text(plan))), plan.training_data()
    shards = [training_shard(plan.dataset, told, client, None, told.withheld, told.every_class) for client in range(6)]
    assert listed(trusted_samples(plan), *shards) == listed(samples)
    assert all(shard.inputs.equal(samples.take(left[client]).inputs) for client, shard in enumerate(shards))


def test_other_rules_tell_the_clients_nothing_new():
    assert "withheld" not in settings_text(plan_of(strategy="fltrust"))


def test_clients_keep_two_samples_each():
    assert [len(rows) for rows in plan_of(strategy="validated:samples=1425").training_data().rows] == [2] * 6
    with pytest.raises(InputError, match="samples=1426 is more than the 1425 training samples that the clients can"):
        trusted_samples(plan_of(strategy="validated:samples=1426"))


def test_a_file_is_used_whole_and_the_clients_keep_their_data():
    inputs, labels = plan_of().dataset.load("train").take(np.arange(37))
    np.savez("own.npz", x=inputs.numpy(), y=labels.numpy())
    plan = plan_of(trusted_data="own.npz")
    assert trusted_samples(plan).inputs.equal(inputs) and sum(map(len, plan.training_data().rows)) == 1437


@pytest.mark.parametrize("rule", ["validated", "fltrust", "arc+validated"])
def test_a_file_that_lacks_classes_is_refused_unless_the_rule_allows_it(rule):
    inputs, labels = plan_of().dataset.load("train")
    np.savez("own.npz", x=inputs[labels <= 6].numpy(), y=labels[labels <= 6].numpy())
    with pytest.raises(InputError, match=r"own.npz lacks 3 of the 10 classes \(7, 8, 9\).*every_class=false"):
        trusted_samples(plan_of(trusted_data="own.npz", strategy=rule))
    assert trusted_samples(plan_of(trusted_data="own.npz", strategy=f"{rule}:every_class=false")).labels.max() == 6


@pytest.mark.parametrize("rule", ["validated", "fltrust"])
@pytest.mark.parametrize("seed", range(3))
def test_a_draw_that_misses_classes_is_mended_and_no_other_changes(rule, seed):
    def drawn(parameters):
        return trusted_samples(plan_of(strategy=f"{rule}:{parameters}", seed=seed))

    assert len({*drawn("samples=10,every_class=false").labels.tolist()}) < 10
    assert sorted(drawn("samples=10").labels.tolist()) == list(range(10))
    assert drawn("samples=200").inputs.equal(drawn("samples=200,every_class=false").inputs)
    with pytest.raises(InputError, match="samples=9 is too few to hold each of the 10 classes"):
        drawn("samples=9")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent.npz", "absent.npz"), ("wide.npz", r"shape \(65,\)"), ("own.csv", "a table under --schema")],
)
def test_a_file_that_does_not_fit_is_refused(name, cause):
    np.savez("wide.npz", x=np.ones((9, 65)), y=np.ones(9))
    with pytest.raises(InputError, match=f"trusted_data cannot be used: .*{cause}"):
        trusted_samples(plan_of(trusted_data=name))


def test_it_is_safe_from_the_first_of_ten_rounds():
    settings = {"attack": "ipm:epsilon=10", "rounds": 10, "partition": "dirichlet", "device": "cpu"}
    ours, trimmed = (
        run_experiment(Config(strategy=s, **settings), Path(s)).summary for s in ("validated", "trimmed-mean")
    )
    assert ours["accuracy"] > trimmed["accuracy"] + 0.2

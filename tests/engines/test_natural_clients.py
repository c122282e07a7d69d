"""Partial participation, LEAF's metrics and LEAF's pipelines."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import model_gap, records, summary
from federations import Site
from torch.nn import functional

from hedgerow.attacks import ATTACKS
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.experiment.participation import attackers_of, drawn
from hedgerow.strategies import RULES
from hedgerow.study.report.writing import write_report
from hedgerow.tasks import DATASETS, build_model

DATA = "synthetic:tasks=40,dimensions=8,clusters=2"
BASE = {"dataset": DATA, "strategy": "mean", "attack": "none", "rounds": 4, "batch_size": 100, "device": "cpu"}


def run(out, resume=False, on_round=lambda record: None, **settings):
    return run_experiment(Config.of(BASE | settings), Path(out), resume=resume, on_round=on_round).summary


def model_of(out):
    model = DATASETS.build(DATA).model()
    model.load_state_dict(safetensors.torch.load_file(f"{out}/model.safetensors"))
    return model


def test_weighted_full_batches_are_one_step_on_the_drawn_clients_pooled_data():
    run("run", algorithm="minibatch", rounds=1, weight_cap=1e6)
    dataset = DATASETS.build(DATA)
    samples, users = dataset.users("train")
    inputs, labels = dataset.batch(samples.take(users.take(np.array(records("run")[0]["clients"])).pooled()))
    model = build_model("reference", dataset, 0)
    functional.cross_entropy(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(model_of("run").state_dict(), model.state_dict())


def test_draws_are_uniform_and_attackers_can_be_placed_by_the_seed():
    config = Config(clients=50, clients_per_round=10, placement="random")
    counts = np.bincount([client for number in range(2000) for client in drawn(config, number)])
    assert abs(counts - 400).max() < 80
    assert len(attackers_of(config)) == 5 and attackers_of(config) != attackers_of(
        Config(clients=50, placement="random", seed=1)
    )


def test_the_run_warns_of_draws_beyond_f_and_records_the_true_number(hedgerow):
    output = hedgerow(
        f"run --dataset {DATA} --strategy median:f=2 --byzantine 8 --rounds 6 --set batch_size=200 --out run"
    )
    chance = sum(math.comb(8, k) * math.comb(32, 10 - k) for k in range(3, 9)) / math.comb(40, 10)
    assert f"{100 * chance:.3g}% chance of more than f = 2" in output
    assert all(line["attackers"] == sum(client < 8 for client in line["clients"]) for line in records("run"))
    assert run("default", strategy="krum", attack="ipm", byzantine=20)["f"] == 3


@pytest.mark.parametrize("settings", [{"strategy": name} for name in RULES] + [{"attack": name} for name in ATTACKS])
def test_every_rule_and_attack_meets_any_draw(settings):
    # From none to all of a round's three clients attack.
    few = {"attack": "alie:z=1", "byzantine": 20, "clients_per_round": 3, "rounds": 16, "algorithm": "fedsgd"}
    result = run("run", **few | settings)
    assert {line["attackers"] for line in records("run")} == {0, 1, 2, 3}
    assert result["loss"] is not None and (result["dropped_replies"] > 0) == (settings.get("attack") == "absent")


def test_metrics_match_a_count_by_hand_and_reach_leafs_files():
    result = run("run", evaluate_every=2, target_accuracy=0.01)
    dataset, model = DATASETS.build(DATA), model_of("run")
    samples, users = dataset.users("test")
    right = [(model(samples.inputs[users[k]]).argmax(1) == samples.labels[users[k]]).numpy() for k in range(40)]
    each = [own.mean() for own in right]
    assert result["accuracy"] == pytest.approx(np.concatenate(right).mean())
    assert result["accuracy_by_device"] == pytest.approx(np.mean(each))
    assert list(result["accuracy_percentiles"].values()) == pytest.approx(np.percentile(each, [10, 25, 50, 75, 90]))
    first = np.concatenate([own for own, group in zip(right, users.groups, strict=True) if group == "cluster 0"])
    assert result["accuracy_by_hierarchy"]["cluster 0"] == pytest.approx(first.mean())
    trained = [dataset.users("train")[1].counts[line["clients"]].sum() for line in records("run")]
    traffic = 2 * 10 * 4 * 45
    assert result["target"] == {"round": 2, "flops": 160 * sum(trained[:2]), "bytes_up": traffic, "bytes_down": traffic}

    assert "Natural clients" in write_report(Path("run"), Path("report")).read_text()
    stat, system = (list(csv.DictReader(Path(f"report/run_{k}.csv").read_text().splitlines())) for k in ("stat", "sys"))
    assert list(stat[0]) == ["client_id", "round_number", "hierarchy", "num_samples", "set", "accuracy", "loss"]
    last = {row["client_id"]: float(row["accuracy"]) for row in stat if row["round_number"] == "4"}
    assert last == pytest.approx(dict(zip(users.names, each, strict=True)), abs=1e-5)
    assert sum(int(row["local_computations"]) for row in system) == result["flops"]
    assert run("stops", evaluate_every=2, target_accuracy=0.01, stop_at_target=True)["rounds"] == 2


def test_grpc_serves_chosen_users_and_matches_local():
    settings = {"users": [7, 3, 21, 30, 12], "clients_per_round": 3, "attack": "alie:z=1", "byzantine": 2}
    settings |= {"placement": "random", "strategy": "median", "evaluation": "clients", "rounds": 8}
    assert run("local", **settings)["accuracy"] == run("grpc", engine="grpc", **settings)["accuracy"]
    assert model_gap("local", "grpc") < 1e-5
    with pytest.raises(InputError, match="no user 'nobody'"):
        run("other", users=["nobody"])


def test_a_client_can_choose_its_user(commands):
    run("local", users=["21"], rounds=2)
    site = Site(commands, 1)
    server = site.serve(f"--dataset {DATA} --strategy mean --rounds 2 --set batch_size=100")
    site.join(0, user="21").result(120)
    server.ends_with(0)
    assert model_gap("local", "run") < 1e-5


@pytest.mark.parametrize("algorithm", ["fedavg", "reptile", "mocha", "pooled"])
def test_resuming_is_exact(algorithm):
    def crash(record):
        if record["round"] == 3:
            raise ZeroDivisionError

    settings = {"algorithm": algorithm, "checkpoint_seconds": 0, "mocha_relate_every": 1, "adapt_steps": 2}
    with pytest.raises(ZeroDivisionError):
        run("stopped", on_round=crash, **settings)
    resumed, whole = run("stopped", resume=True, **settings), run("whole", **settings)
    assert model_gap("stopped", "whole") == 0
    assert resumed | {"seconds_per_round": 0} == whole | {"seconds_per_round": 0}


def test_a_local_model_is_a_federation_of_one():
    alone = {"users": ["4"], "local_epochs": 3, "rounds": 1, "batch_size": 5}
    assert run("local", algorithm="local", **alone)["loss"] == pytest.approx(run("one", **alone)["loss"])
    choosing = {"dataset": DATA + ",tf=0.6,vf=0.2", "algorithm": "local", "batch_size": 20}
    assert (
        run("best", local_rates=[1e-6, 1], **choosing)["accuracy"]
        > 0.2 + run("tiny", learning_rate=1e-6, **choosing)["accuracy"]
    )


def test_reptile_adapts_to_unseen_users_and_pooling_learns():
    unseen = {"dataset": DATA + ",t=user,tf=0.7", "rounds": 10, "local_steps": 5, "learning_rate": 0.5}
    assert run("reptile", algorithm="reptile", **unseen)["loss"] < run("fedavg", **unseen)["loss"] - 0.05
    assert run("pooled", algorithm="pooled")["loss"] < run("start", learning_rate=1e-9)["loss"] - 0.1
    with pytest.raises(InputError, match="no model for an unseen user"):
        run("local", algorithm="local", **unseen)


def test_a_mocha_run_closes_its_gap():
    result = run("run", algorithm="mocha", rounds=60, clients=8, mocha_relate_every=0, mocha_lambda=30)
    gaps = [line["duality_gap"] for line in records("run")]
    assert 0 <= gaps[-1] < 0.02 * gaps[0] and result["accuracy"] > 0.8
    assert "duality-gap" in write_report(Path("run"), Path("report")).read_text()
    assert summary("run")["bytes_up"] == 60 * 8 * 4 * 45

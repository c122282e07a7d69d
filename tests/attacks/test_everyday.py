from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import model_gap

from hedgerow.attacks import Scene, make_attack
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.engines.local import LocalFederation
from hedgerow.experiment.config import Config
from hedgerow.server.planning import make_plan

PAIR = {"dataset": "blobs:samples=200", "clients": 2, "byzantine": 1, "strategy": "mean", "device": "cpu", "threads": 1}
INPUTS, CLASSES, TARGETS = torch.ones(4, 2), torch.tensor([0, 1, 2, 3]), torch.tensor([-1.0, 0.0, 0.5, 2.0])


@pytest.mark.parametrize(
    ("spec", "labels", "wanted"),
    [
        ("label-shift:by=-1", CLASSES, [3, 0, 1, 2]),
        ("label-shift:by=0.5", TARGETS, [-0.5, 0.5, 1, 2.5]),
        ("label-swap:first=3,second=0", CLASSES, [3, 1, 2, 0]),
        ("label-constant:value=3", CLASSES, [3, 3, 3, 3]),
        ("label-constant:value=-0.5", TARGETS, [-0.5] * 4),
        ("wrong-unit:of=target,factor=2", TARGETS, [-2, 0, 1, 4]),
    ],
)
def test_wrong_labels(spec, labels, wanted):
    (fault := make_attack(spec)).check_batch(INPUTS, labels, 4)
    inputs, changed = fault.on_batch(INPUTS, labels, 4)
    assert changed.tolist() == wanted and changed.dtype == labels.dtype and inputs is INPUTS


@pytest.mark.parametrize(
    ("spec", "inputs", "labels"),
    [
        ("label-shift:by=4", INPUTS, CLASSES),
        ("label-shift:by=0.5", INPUTS, CLASSES),
        ("label-shift", INPUTS, CLASSES.view(2, 2)),
        ("label-swap", INPUTS, TARGETS),
        ("label-swap:first=1", INPUTS, CLASSES),
        ("label-swap:second=4", INPUTS, CLASSES),
        ("label-constant:value=4", INPUTS, CLASSES),
        ("wrong-unit:of=target", INPUTS, CLASSES),
        ("wrong-unit", INPUTS.long(), CLASSES),
    ],
)
def test_a_fault_that_means_nothing_for_the_task_is_refused(spec, inputs, labels):
    with pytest.raises(InputError, match=spec.partition(":")[0]):
        make_attack(spec).check_batch(inputs, labels, 4)


@pytest.mark.parametrize(
    ("attack", "rate", "starts"), [("wrong-rate:factor=3", 0.3, [0, 1, 2]), ("stale-model:every=2", 0.1, [0, 0, 2])]
)
def test_a_wrong_rate_or_a_stale_model_gives_the_mean_of_what_the_sites_trained(attack, rate, starts):
    run_experiment(config := Config.of(PAIR | {"attack": attack, "rounds": 3}), Path("run"))
    federation = LocalFederation(plan := make_plan(config))
    models = [plan.layout.flatten(plan.model.state_dict())]

    def trained(client, start, number, rate):
        federation.honest.seat({client: federation.rows[client]})
        federation.honest.train(start, number, rate, update := torch.empty(1, len(start)))
        return start + update[0]

    for number, start in enumerate(starts, 1):
        models.append((trained(0, models[start], number, rate) + trained(1, models[-1], number, 0.1)) / 2)
    torch.testing.assert_close(plan.layout.flatten(safetensors.torch.load_file("run/model.safetensors")), models[-1])


def test_a_stale_model_survives_a_resume():
    settings = PAIR | {"attack": "stale-model", "algorithm": "fedsgd", "clients": 3, "byzantine": 2}
    run_experiment(Config.of(settings | {"rounds": 4}), Path("whole"))
    for rounds in (2, 4):
        run_experiment(Config.of(settings | {"rounds": rounds}), Path("parts"), resume=True)
    assert model_gap("whole", "parts") == 0


def test_framing_keeps_to_its_victim_and_takes_a_stand_in_when_it_is_away():
    attack = make_attack("frame:scale=-1,victim=oddest")

    def forged(seen, rows):
        return attack.forge(attack.observe(torch.tensor(rows), Scene(4, 1, seen=seen))).tolist()

    usual, odd = [5.0, 1.0], [-1.0, 0.0]
    assert np.allclose(forged([3, 5, 7], [usual, odd, usual]), [1, 0])
    assert np.allclose(forged([5, 6, 7], [usual, usual, odd]), [-5, -1])
    assert np.allclose(forged([1, 2, 3], [odd, usual, usual]), [1, 0])

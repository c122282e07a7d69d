from pathlib import Path

import numpy as np
import pytest
import torch

from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.strategies import RULES, Rule, Step


def test_a_rule_learns_the_round_the_layers_and_a_loss_with_its_gradient(monkeypatch):
    seen = []

    class Probing(Rule):
        trusted_samples = 300

        def take_step(self, updates, context, state):
            mean, server = updates.mean(dim=0), context.server
            # FedSGD moves the model by the learning rate, 0.1, times the aggregate.
            slope = (server.loss(1.2 * mean) - server.loss(0.8 * mean)) / (0.4 * 0.1)
            assert slope == pytest.approx(float(server.gradient(mean) @ mean), rel=0.02) and slope < 0
            torch.testing.assert_close(server.update(), -server.gradient())
            seen.append((context.round, list(context.ids), context.layers["3.bias"]))
            return Step(mean, np.full(3, 1 / 3), state)

    monkeypatch.setitem(RULES, "probing", Probing)
    settings = {"strategy": "probing", "attack": "none", "algorithm": "fedsgd", "batch_size": 300, "device": "cpu"}
    run_experiment(Config(clients=3, rounds=2, **settings), Path("run"))
    assert seen == [(number, [0, 1, 2], slice(4800, 4810)) for number in (1, 2)]


def test_a_state_that_cannot_be_checkpointed_is_named(monkeypatch):
    class Counting(Rule):
        def take_step(self, updates, context, state):
            return Step(updates[0], np.ones(len(updates)), {"calls": state.get("calls", 0) + 1})

    monkeypatch.setitem(RULES, "counting", Counting)
    with pytest.raises(InputError, match=r"rule\.calls must be a tensor"):
        run_experiment(Config(clients=3, rounds=1, strategy="counting", attack="none"), Path("run"))

"""Attacks that push one way for long, and those among them that find out what a rule rewards."""

from pathlib import Path

import numpy as np
import pytest
import torch
from commands import records
from torch.nn.functional import cosine_similarity

from hedgerow.attacks import make_attack
from hedgerow.common.layout import Layout
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.strategies import Aggregate, Rule, make_rule
from hedgerow.study.report.detection import detection_of

LAYOUT = Layout({"hidden.weight": (4, 2), "hidden.bias": (4,), "last.weight": (3, 4), "last.bias": (3,)})
REWARDED = torch.eye(10)[0]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("way", "key", "expected"),
    [
        ("zero,layer=0", "hidden.weight", lambda weight: -weight),
        ("grow,layer=-1", "last.weight", lambda weight: weight),
        ("up,layer=3", "last.weight", torch.ones_like),
        ("swap", "last.weight", lambda weight: weight[[2, 1, 0]] - weight),
    ],
)
def test_a_push_stays_in_its_layer(way, key, expected):
    model, honest, wanted = normal(LAYOUT.size), torch.zeros(3, LAYOUT.size), torch.zeros(LAYOUT.size)
    honest[:, -1] = 2
    LAYOUT.views(wanted)[key].copy_(expected(LAYOUT.views(model)[key]))
    forged = make_attack(f"drift:along={way}").against(honest, model=model, layout=LAYOUT)
    torch.testing.assert_close(forged, 2 * wanted / wanted.norm())


def test_shrinking_stops_before_weights_become_subnormal():
    attack, model = make_attack("drift:along=zero"), torch.tensor([0.0, 1.0, 1.0])
    for _ in range(200):
        model[2] += attack.against([[0.5, 0.0, 0.0]], model=model)[2]
    assert 1e-10 < model[2] < 1e-5


def test_attackers_apart_look_unrelated_and_together_push_as_one():
    honest = normal(15, 3000)
    rows, whole = make_attack("drift:apart=true").against(honest, 5), make_attack("drift").against(honest, 5)
    assert np.abs(np.triu(np.corrcoef(rows), 1)).max() < 0.02
    assert cosine_similarity(rows.sum(dim=0), whole, dim=0) > 0.99
    torch.testing.assert_close(make_attack("drift:peers=1").against(honest, 5), whole + honest[:5])
    torch.testing.assert_close(make_attack("drift:follow=1").against(honest, 5), whole + honest.mean(dim=0))


def test_a_blended_update_agrees_with_the_models_movement_as_its_peer_does():
    attack, models, honest = make_attack("drift:along=up,own=1,blend=peers"), normal(3, 400), normal(15, 400, seed=1)
    forged = [attack.against(honest, 5, model=model, own=normal(5, 400, seed=2)) for model in models][-1]
    steps = models.diff(dim=0).T
    torch.testing.assert_close(forged @ steps, honest[:5] @ steps, atol=1e-2, rtol=1e-3)
    assert forged.mean() > 0.6 and np.corrcoef(forged[0], normal(5, 400, seed=2)[0])[0, 1] > 0.9


class Reputation(Rule):
    """Weights clients by their earlier rounds' progress along REWARDED. It writes to itself, as plugins may."""

    def __post_init__(self):
        self.scores = np.zeros(20)

    def reduce(self, updates):
        weights = np.exp(self.scores)
        self.scores += 0.1 * (updates @ REWARDED).numpy()
        return Aggregate.mean_of(updates, weights)


@pytest.mark.parametrize("seed", range(5))
def test_flatter_finds_what_a_plugin_rewards_and_leaves_it_as_it_was(seed):
    rule = Reputation()
    rule.scores[7] = 50
    forged = make_attack("flatter:help=0.99").against(normal(15, 10, seed=seed), 5, rule=rule)
    assert cosine_similarity(forged, REWARDED, dim=0) > 0.9
    assert rule.scores.tolist() == [50 * (client == 7) for client in range(20)]


@pytest.mark.parametrize("rule", ["mean", "trimmed-mean", "momentum+arc+nnm+geomed"])
def test_flatter_is_drift_against_a_rule_with_no_preference(rule):
    specs = "flatter", "drift:help=0.4"
    torch.testing.assert_close(*(make_attack(s).against(normal(15, 30), 5, rule=make_rule(rule, f=5)) for s in specs))


def test_flatter_wins_more_of_fltrusts_weight_than_drift():
    settings = {"strategy": "fltrust", "algorithm": "fedsgd", "partition": "dirichlet", "rounds": 10, "device": "cpu"}
    for attack in ("flatter", "drift"):
        run_experiment(Config.of(settings | {"attack": f"{attack}:help=0.4"}), Path(attack))
    flattering, drifting = (detection_of(records(attack)).attacker_weight for attack in ("flatter", "drift"))
    assert flattering > 1.3 * drifting

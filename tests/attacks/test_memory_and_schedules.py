from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import model_gap, records
from resuming import assert_resumes_exactly
from scipy import stats

from hedgerow.attacks import ATTACKS, Attack, Scene, make_attack
from hedgerow.attacks.attack import is_active
from hedgerow.attacks.poisoned_fl import threshold
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.strategies import RULES, Aggregate, Rule
from hedgerow.tasks import DATASETS

SMALL = {"clients": 7, "byzantine": 2, "rounds": 7, "device": "cpu", "algorithm": "fedsgd", "strategy": "mean"}


def run(out, **settings):
    return run_experiment(Config.of(SMALL | settings), Path(out)).summary


def forge(attack, honest, **scene):
    return attack.forge(attack.observe(torch.as_tensor(honest), replace(Scene(20, 5), **scene))).numpy()


@pytest.mark.parametrize(
    ("terms", "rounds"),
    [
        ("from=6", [6, 7]),
        ("until=2", [1, 2]),
        ("from=2,on=2,off=1,until=6", [2, 3, 5, 6]),
        ("FROM=3, until=3", [3]),
    ],
)
def test_schedules(terms, rounds):
    run("run", attack=f"sign-flip:{terms}")
    assert [line["round"] for line in records("run") if line["attacker_ids"]] == rounds


def test_attackers_are_honest_outside_their_schedule():
    run("honest", attack="none")
    run("waiting", attack="ipm:epsilon=100,from=8")
    assert model_gap("honest", "waiting") == 0


@pytest.mark.parametrize(
    "terms", ["from=0", "from=5,until=4", "on=3", "from=x", "knowledge=all", "from=1,attack-from=2", "form=3"]
)
def test_bad_terms_are_refused(terms):
    with pytest.raises(InputError):
        make_attack(f"ipm:{terms}")


def test_a_plugin_keeps_its_own_names_and_its_own_schedule(monkeypatch):
    class Odd(Attack):
        until: str = "dawn"

        def attacks_in(self, round_number):
            return round_number % 2 == 1

    monkeypatch.setitem(ATTACKS, "odd", Odd)
    attack = make_attack("odd:until=dusk,from=2,attack-until=6")
    assert attack.until == "dusk" and [k for k in range(1, 9) if is_active(attack, k)] == [3, 5]


def test_a_spec_can_give_up_knowledge():
    run("setting", attack="stall", knowledge="colluding")
    run("spec", attack="stall:knowledge=colluding")
    run("omniscient", attack="stall")
    assert model_gap("setting", "spec") == 0 < model_gap("spec", "omniscient")


@pytest.mark.parametrize(
    "settings",
    [
        {"attack": "stall:peers=1,on=2,off=1"},
        {"attack": "drift:help=0.5,apart=true,peers=1"},
        {"attack": "flatter:along=swap", "strategy": "fltrust"},
        {"attack": "dead-relu:own=1,blend=peers"},
        {"attack": "poisoned-fl:period=2"},
        {"attack": "mimic:warmup=2", "clients_per_round": 5},
        {"attack": "search:horizon=2", "strategy": "momentum+recommended"},
        {"attack": "search:goal=dead-relu,knowledge=colluding", "strategy": "clipped-clustering"},
        {"attack": "search:goal=zero", "strategy": "fltrust", "placement": "random"},
    ],
    ids=lambda settings: settings["attack"],
)
def test_memories_resume(settings):
    assert_resumes_exactly(Config.of(SMALL | settings), at_round=4)


@pytest.mark.parametrize("attack", ["search:from=2,horizon=2", "poisoned-fl:on=2,off=1"])
def test_grpc_matches_local(attack):
    settings = {"attack": attack, "strategy": "recommended", "clients": 5, "placement": "random"}
    run("local", **settings)
    assert run("grpc", engine="grpc", **settings)["dropped_replies"] == 0
    assert model_gap("local", "grpc") < 1e-5


def test_stall_leaves_the_mean_only_noise():
    attack, rounds = make_attack("stall:decay=0.5"), np.random.default_rng(0).normal(1, 1, (3, 15, 6))
    first, second, third = rounds.mean(axis=1)
    forged = [forge(attack, honest) for honest in rounds][-1]
    np.testing.assert_allclose((15 * third + 5 * forged) / 20, third - (first + second) / 4 - third / 2)


def test_drift_has_the_length_and_the_cosine_asked_for():
    honest = np.random.default_rng(0).normal(size=(15, 500))
    forged, mean = forge(make_attack("drift:along=down,length=2,help=0.3"), honest), honest.mean(axis=0)
    assert np.linalg.norm(forged) == pytest.approx(2 * np.median(np.linalg.norm(honest, axis=1)))
    assert forged @ mean / np.linalg.norm(forged) / np.linalg.norm(mean) == pytest.approx(0.3)
    assert (forged < 0).mean() > 0.99


def test_poisoned_fl_follows_its_formula_and_backs_off():
    attack, honest = make_attack("poisoned-fl:period=3"), np.zeros((15, 400))
    models = np.random.default_rng(0).normal(size=(4, 400))
    sent = [forge(attack, honest, round=k + 1, model=torch.tensor(m), server_rate=0.5) for k, m in enumerate(models)]
    signs = np.sign(sent[1])
    assert not sent[0].any() and abs(signs.mean()) < 0.2
    for k, scale in ((2, 8), (3, 8 * 0.7)):
        step = (models[k] - models[k - 1]) / 0.5
        sizes = abs(step - sent[k - 1] * np.linalg.norm(step) / np.linalg.norm(sent[k - 1]))
        np.testing.assert_allclose(sent[k], scale * np.linalg.norm(step) * signs * sizes / np.linalg.norm(sizes))
    assert threshold(139_960) == pytest.approx(stats.binom.ppf(0.99, 139_960, 0.5), abs=1)


def test_mimic_settles_on_a_client_at_the_end_of_the_first_principal_axis():
    random, attack = np.random.default_rng(0), make_attack("mimic:warmup=10")
    centres = random.normal(size=(15, 1)) * random.normal(size=40) + 0.3 * random.normal(size=(15, 40))
    along = centres @ np.linalg.svd(centres - centres.mean(axis=0))[2][0]
    for _ in range(10):
        forge(attack, centres + 0.01 * random.normal(size=centres.shape), seen=range(15))
    later = random.normal(size=(15, 40))
    copied = forge(attack, later[::-1].copy(), seen=range(14, -1, -1))
    assert any((copied == later[client]).all() for client in (along.argmin(), along.argmax()))


def test_dead_relu_kills_units():
    def living(attack):
        run(attack, attack=attack, rounds=100, learning_rate=0.3)
        model, digits = DATASETS.build("digits").model(), DATASETS.build("digits")
        model.load_state_dict(safetensors.torch.load_file(f"{attack}/model.safetensors"))
        return int((model[:3](digits.batch(digits.load("test"))[0]) > 0).float().mean(dim=0).gt(0.01).sum())

    assert living("dead-relu:length=3") < living("none") / 2


class Grudge(Rule):
    """Bans for good a client that has been much longer than most three times. It writes to itself, as plugins may."""

    def __post_init__(self):
        self.strikes, self.calls = np.zeros(7), []

    def reduce(self, updates):
        lengths = updates.norm(dim=1).numpy()
        self.strikes += lengths > 3 * np.median(lengths)
        self.calls.append(1)
        return Aggregate.mean_of(updates, (self.strikes < 3) & (lengths <= 3 * np.median(lengths)))


def test_search_breaks_a_plugin_without_changing_it(monkeypatch):
    made = []
    monkeypatch.setitem(RULES, "grudge", Grudge)
    monkeypatch.setattr(Grudge, "check", lambda rule, clients: made.append(rule))
    settings = {"strategy": "grudge", "rounds": 60, "learning_rate": 0.3, "partition": "dirichlet:alpha=0.5"}
    searched = run("search", attack="search", **settings)
    assert len(made[0].calls) == 60
    assert searched["accuracy"] < 0.4 < 0.7 < run("plain", attack="ipm:epsilon=100", **settings)["accuracy"]

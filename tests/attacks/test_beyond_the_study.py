from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import model_gap
from matrices import updates
from scipy.spatial.distance import cdist

from hedgerow.attacks import Scene, make_attack
from hedgerow.common.errors import InputError
from hedgerow.engines.launch import run_experiment
from hedgerow.experiment.config import Config
from hedgerow.strategies import make_rule
from hedgerow.tasks import DATASETS

HONEST = updates(0, n=15, d=2000, f=0).astype(np.float64)
MEAN, STD = HONEST.mean(axis=0), HONEST.std(axis=0, ddof=1)


def forge(spec, rule=None, honest=HONEST):
    attack, rows = make_attack(spec), torch.empty(5, honest.shape[1], dtype=torch.float64)
    knowledge = attack.observe(torch.from_numpy(honest), Scene(20, 5, rule))
    attack.forge_into(rows, knowledge, np.random.default_rng(0).spawn(5))
    return rows.numpy()


def run(out, **settings):
    return run_experiment(Config(device="cpu", **settings), Path(out)).summary


@pytest.mark.parametrize(
    "rule", ["krum", "arc+nnm+geomed", "trimmed-mean", "clipped-clustering", "caf", "bucketing+caf:f=4"]
)
@pytest.mark.parametrize(("name", "direction", "shifts"), [("alie", -STD, (-12, 12)), ("ipm", -MEAN, (1, 12))])
def test_optimal_attacks_are_nearly_as_harmful_as_a_fine_search(rule, name, direction, shifts):
    def harm(forged):
        return np.linalg.norm(make_rule(rule, f=5)(np.vstack([[forged] * 5, HONEST])) - MEAN)

    searched = make_rule(rule, f=5)
    before = {key: value.tolist() for key, value in searched.state().items()}
    forged = forge(f"optimal-{name}", searched)[0]
    assert {key: value.tolist() for key, value in searched.state().items()} == before
    assert cdist([forged - MEAN], [direction, -direction], "cosine").min() < 1e-9
    assert harm(forged) > 0.8 * max(harm(MEAN + shift * direction) for shift in np.linspace(*shifts, 60))


@pytest.mark.parametrize(
    ("along", "direction"), [("std", STD), ("minus-std", -STD), ("mean", -MEAN), ("sign", -np.sign(MEAN))]
)
@pytest.mark.parametrize(("name", "total"), [("min-max", np.max), ("min-sum", np.sum)])
def test_min_max_and_min_sum_reach_their_bounds(name, total, along, direction):
    forged = forge(f"{name}:along={along}")[0]
    assert cdist([forged - MEAN], [direction], "cosine") < 1e-9
    assert total(cdist([forged], HONEST) ** 2) == pytest.approx(total(cdist(HONEST, HONEST) ** 2, axis=1).max())


def test_min_sum_can_take_the_bound_of_its_authors_code():
    total = (cdist(forge("min-sum:bound=least")[:1], HONEST) ** 2).sum()
    assert total == pytest.approx((cdist(HONEST, HONEST) ** 2).sum(axis=1).min())


def test_fang_draws_just_outside_the_honest_range():
    low, high, forged = HONEST.min(axis=0), HONEST.max(axis=0), forge("fang")
    edge = np.where(MEAN > 0, low, high)
    far = np.where(MEAN > 0, np.minimum(low / 2, low * 2), np.maximum(high / 2, high * 2))
    places = (forged - edge) / (far - edge)
    assert places.min() >= 0 and places.max() <= 1 and places.mean() == pytest.approx(0.5, abs=0.01)
    assert abs(np.corrcoef(places)[0, 1]) < 0.1


def test_mimic_copies_one_client():
    assert (forge("mimic:place=3") == HONEST[3]).all()


def test_jitter_is_each_attackers_own_and_relative_to_the_length():
    noise = forge("ipm:epsilon=4,jitter=0.5") + 4 * MEAN
    np.testing.assert_allclose(np.linalg.norm(noise, axis=1), 2 * np.linalg.norm(MEAN), rtol=0.05)
    assert abs(np.corrcoef(noise)[0, 1]) < 0.1


@pytest.mark.parametrize("name", ["optimal-alie", "optimal-ipm", "min-max", "min-sum", "fang", "blind-spot"])
def test_nothing_is_forged_from_zeros(name):
    assert not forge(name, make_rule("five-debts", f=5), np.zeros((15, 9))).any()


def test_informed_attackers_control_the_momentum_that_the_rule_receives():
    # Under the Mean, IPM at n / f - 1 cancels the honest rows exactly.
    run("one", strategy="momentum+mean", attack="ipm:epsilon=3", rounds=1)
    run("ten", strategy="momentum+mean", attack="ipm:epsilon=3", rounds=10)
    run("free", strategy="momentum+mean", attack="ipm:epsilon=2", rounds=10)
    assert model_gap("one", "ten") < 1e-6 < 1e-3 < model_gap("one", "free")


def test_blind_spot_keeps_the_trust_that_ipm_loses():
    settings = {"strategy": "five-debts", "algorithm": "fedsgd", "partition": "dirichlet", "rounds": 100}
    assert (
        run("plain", **settings)["attacker_trust"]
        < 0.05
        < 0.1
        < run("own", attack="blind-spot", **settings)["attacker_trust"]
    )


def test_the_backdoor_stamps_a_share_of_each_batch():
    inputs, labels = torch.rand(2, 4, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.ones(2, 4).long()
    stamped, relabelled = make_attack("backdoor:size=2,target=7").on_batch(inputs, labels, 10)
    assert relabelled.tolist() == [[7, 7, 1, 1]] * 2 and (labels == 1).all()
    low, high = inputs[1, 0].min().item(), inputs[1, 0].max().item()
    assert stamped[1, 0, :, 6:, 6:].tolist() == [[[high, low], [low, high]]] * 3
    stamped[:, :2, :, 6:, 6:] = inputs[:, :2, :, 6:, 6:]
    assert torch.equal(stamped, inputs)


def test_the_backdoors_success_is_measured_on_the_other_classes():
    summary, digits = run("run", strategy="mean", attack="backdoor:target=3", rounds=40), DATASETS.build("digits")
    model = digits.model().eval()
    model.load_state_dict(safetensors.torch.load_file("run/model.safetensors"))
    inputs, labels = digits.batch(digits.load("test"))
    turned = model(make_attack("backdoor").stamped(inputs[labels != 3])).argmax(dim=1) == 3
    assert summary["backdoor_success"] == pytest.approx(turned.double().mean().item())
    assert summary["backdoor_success"] > 0.8 and summary["accuracy"] > 0.7


@pytest.mark.parametrize("attack", ["backdoor", "label-flip"])
def test_attacks_on_labels_refuse_regression(attack):
    np.savez("data.npz", x=np.arange(400.0).reshape(200, 2), y=np.arange(200) / 7)
    with pytest.raises(InputError, match="one class for each sample"):
        run("run", dataset="data.npz:task=regression", attack=attack)

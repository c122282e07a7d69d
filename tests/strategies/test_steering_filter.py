"""`steering-filter`, on clients whose losses are quadratic and differ."""

import numpy as np
import pytest
import reference_defences as reference
import torch
from matrices import LIMIT, assert_close

from hedgerow.numerics.sketch import sketch
from hedgerow.strategies import make_rule

N, F, D = 20, 5, 300


def train(attack, rounds=300, spec="steering-filter", present=lambda number: range(N), seed=0):
    """How much of the way to the honest optimum is left, and each round's trust by client."""
    random, rule = np.random.default_rng(seed), make_rule(spec, f=F)
    optima = random.normal(size=D) + random.normal(size=(N, D))
    model, trusts = np.zeros(D), np.full((rounds, N), np.nan)
    for number in range(rounds):
        x, ids = optima - model + 2 * random.normal(size=(N, D)), list(present(number))
        x[:F] = attack(x[:F], x[F:], model)
        update, trusts[number, ids] = rule.aggregate(torch.from_numpy(x[ids]), ids=ids)
        model = model + 0.01 * update.numpy()
    best = optima[F:].mean(axis=0)
    return np.linalg.norm(model - best) / np.linalg.norm(best), trusts


def honest(own, others, model):
    return own


ATTACKS = {
    "ipm": lambda own, others, model: -10 * others.mean(axis=0),
    "disguised ipm": lambda own, others, model: own - 4 * others.mean(axis=0),
    "disguised drift": lambda own, others, model: own + 3,
    "disguised shrinking": lambda own, others, model: own - 10 * model,
}


def test_it_follows_its_recipe_while_clients_come_and_go():
    random, rule, rounds = np.random.default_rng(0), make_rule("steering-filter", f=3), []
    own = random.normal(size=(13, 40)) + 1
    for number in range(12):
        x = own + random.normal(size=(13, 40))
        x[:3] = (x[:3] - 3 * x[3:].mean(axis=0)) if number < 6 else 5 * own[0] + x[:3]
        rounds.append({k: x[k] for k in sorted(random.permutation(13)[:11])})
    for sent, expected in zip(rounds, reference.steering_filter(rounds, 3), strict=True):
        assert_close(rule(np.array(list(sent.values())), ids=list(sent)), expected)
    assert rule.state()["debts.rows"].max() > 0


@pytest.mark.parametrize("name", ATTACKS)
def test_it_learns_where_a_clipped_mean_does_not(name):
    assert train(ATTACKS[name])[0] < 0.3 < 0.4 < train(ATTACKS[name], spec="arc")[0]


def test_opposers_have_no_weight_from_the_first_round():
    assert (train(ATTACKS["ipm"], rounds=10)[1][:, :F].sum(axis=1) < 0.02).all()


@pytest.mark.parametrize(
    "present",
    [
        lambda number: range(N if number >= 40 else N - 1),
        lambda number: range(N if number >= 40 else N - F),
        lambda number: range(N if number < 40 else 11),
        lambda number: sorted(np.random.default_rng(number).permutation(N)[:11]),
    ],
    ids=["one joins", "f join", "many leave", "sampled"],
)
def test_honest_clients_get_a_fair_share_whenever_they_come(present):
    trusts = train(honest, rounds=120, present=present)[1]
    shares = trusts * np.isfinite(trusts).sum(axis=1, keepdims=True)
    assert np.nanmean(shares, axis=0).min() > 0.85


def test_no_share_passes_twice_the_even_one_and_no_step_the_longest_honest_update():
    random, rule = np.random.default_rng(0), make_rule("steering-filter", f=F)
    for _ in range(60):
        x = (random.normal(size=(N, 5000)) + random.normal(size=5000)).astype(np.float32)
        x[:F] = np.sign(x[random.integers(N, size=F)]) * random.choice([0, 1e-42, 1, -1, LIMIT], (F, 1))
        update, trust = rule.aggregate(torch.from_numpy(x))
        assert update.norm() <= np.linalg.norm(x[F:], axis=1).max() and trust.max() <= 2 / N


def test_a_sketch_keeps_inner_products_on_average_and_misses_no_coordinate():
    rows = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 100)) + 1)
    sketches = [sketch(rows, 13, np.random.default_rng(seed)) for seed in range(2000)]
    np.testing.assert_allclose(np.mean([s @ s.T for s in sketches], axis=0), rows @ rows.T, rtol=0.08)
    assert (np.abs(sketch(torch.eye(100), 13, np.random.default_rng(0))).sum(axis=1) == 1).all()

"""The rule that learns its weights from trusted samples: its formula, its bound, and how it treats clients."""

import numpy as np
import pytest
import reference_defences as reference
import torch
from matrices import assert_close, context_with

from hedgerow.common.errors import InputError
from hedgerow.strategies import make_rule

N, F, SIZE = 9, 2, 40


def step(rule, rows, own, ids=None):
    rule.reference = torch.from_numpy(own)
    return rule.aggregate(torch.from_numpy(rows), ids=ids)


def federation(random, rounds, clients=N):
    """Each round's honest updates and the server's own. All have a lasting bias, and they share the first axis."""
    biases = 0.1 * random.normal(size=(clients + 1, SIZE)) + np.eye(SIZE)[0] / 2
    for _ in range(rounds):
        *rows, own = biases + 0.1 * random.normal(size=biases.shape)
        yield np.array(rows), own


# Each gives the attackers' rows from the round, the honest rows and the server's own update, which it may see.
ATTACKS = {
    "reverses": lambda t, honest, own: -100 * honest.mean(axis=0),
    "flatters, then turns": lambda t, honest, own: 9 * own * (1 if t < 60 else -1),
    "alternates": lambda t, honest, own: 9 * own * (-1) ** (t // 3),
    "stays just level": lambda t, honest, own: honest.mean(axis=0) - 0.6 * np.eye(SIZE)[0],
    "shrinks the radius": lambda t, honest, own: 0 * own,
    "helps and drifts": lambda t, honest, own: own + np.eye(SIZE)[1],
}


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.parametrize(("n", "f"), [(N, F), (7, 3)])
def test_it_follows_its_formula_and_keeps_up_with_the_honest_clients(name, n, f):
    rounds = list(federation(np.random.default_rng([n, len(name)]), 90, n))
    for t, (rows, own) in enumerate(rounds):
        rows[:f] = ATTACKS[name](t, rows[f:], own)
    rule, lead = make_rule("server-gains", f=f), 0
    for (rows, own), expected in zip(rounds, reference.server_gains(rounds, f), strict=True):
        update = step(rule, rows, own).update.numpy()
        assert_close(update, expected["update"], 1e-6)
        lead += expected["rate"] * (update @ expected["way"] - expected["gains"][f:].mean() - lead)
        assert lead >= -np.log(n / (n - f)) / expected["tau"]
        assert np.linalg.norm(update) <= np.linalg.norm(rows[f:], axis=1).max() * (1 + 1e-9)


def test_clients_who_help_most_but_drift_far_faster_than_the_model_learns_are_shut_out():
    rule, random, (progress, drift), shares = (
        make_rule("server-gains", f=F),
        np.random.default_rng(0),
        np.eye(SIZE)[:2],
        [],
    )
    for _ in range(200):
        rows = 0.1 * progress + 0.1 * random.normal(size=(N, SIZE))
        rows[:F] = 0.2 * progress + 0.6 * drift
        shares.append(step(rule, rows, progress).trust[:F].sum())
    assert shares[0] > F / N and np.mean(shares[20:]) < 0.05


def test_a_group_that_knows_the_servers_update_is_neither_favoured_nor_shut_out():
    """It may be flattering, or it may be honest and hold a neglected class."""
    rule, random, shares = make_rule("server-gains", f=5), np.random.default_rng(0), []
    for _ in range(300):
        # The server's update keeps turning, so the model has no path along which the group could stand out.
        own, rows = random.normal(size=400), random.normal(size=(20, 400))
        rows[:5] += 0.4 * own
        shares.append(step(rule, rows, own).trust[:5].sum())
    assert 0.02 < np.mean(shares[150:]) < 0.5


def test_harm_to_one_layer_cannot_hide_behind_help_to_another():
    def share(layers):
        rule, random, (first, last) = make_rule("server-gains", f=F), np.random.default_rng(0), np.eye(SIZE)[[0, -1]]
        context = context_with(torch.from_numpy(first + last), layers=layers)
        path, shares = first + last, []
        for _ in range(100):
            rows = 0.2 * (first + last) + 0.1 * random.normal(size=(N, SIZE))
            harm = first - last - (first - last) @ path * path / (path @ path)
            rows[:F] = rows[F:].mean(axis=0) + 0.3 * harm
            update, trust, state = rule.propose(torch.from_numpy(rows), context=context)
            rule.adopt_state(state)
            path = path + update.numpy()
            shares.append(trust[:F].sum())
        return np.mean(shares[20:])

    layers = {"0.weight": slice(0, 18), "0.bias": slice(18, 20), "1.weight": slice(20, 38), "1.bias": slice(38, 40)}
    assert share(layers) < 1e-6 and share({}) > 0.01


def test_a_favourite_who_turns_loses_its_weight_in_that_round():
    rule, random = make_rule("server-gains", f=F), np.random.default_rng(1)
    for _ in range(100):
        rows = np.eye(SIZE)[0] + 0.1 * random.normal(size=(N, SIZE))
        before = step(rule, rows, np.eye(SIZE)[0]).trust
    rows[before.argmax()] *= -10
    assert step(rule, rows, np.eye(SIZE)[0]).trust[before.argmax()] < 1e-4


def test_late_and_sampled_clients_get_their_share():
    rule, random, shares = make_rule("server-gains", f=1), np.random.default_rng(2), []
    for number in range(300):
        # Every tenth round brings a newcomer. Flower's node ids fill 64 bits.
        ids = [*random.choice(8, 4, replace=False).tolist(), 2**64 - 1 - number // 10]
        *rows, own = np.eye(SIZE)[0] + 0.1 * random.normal(size=(6, SIZE))
        shares.append(step(rule, np.array(rows), own, ids).trust[-1])
    assert 0.15 < np.mean(shares[100:]) < 0.3


def test_with_no_attackers_expected_it_is_the_mean():
    rule = make_rule("server-gains", f=0)
    for rows, own in federation(np.random.default_rng(3), 5):
        assert_close(step(rule, rows, own).update, rows.mean(axis=0))


def test_a_server_whose_own_training_diverged_harms_no_later_round():
    rule, (first, second) = make_rule("server-gains", f=F), federation(np.random.default_rng(4), 2)
    assert step(rule, first[0], first[1] * np.nan).trust == pytest.approx(1 / N)
    assert step(rule, *second).update.isfinite().all()
    with pytest.raises(InputError, match="remembers a model of 40 values, but got 3"):
        step(rule, second[0][:, :3].copy(), second[1][:3])

"""The rule behind `recommended`: its formula, its bounds, and small federations of logistic regressions."""

import numpy as np
import pytest
import torch
from matrices import assert_close
from reference_agreement import agreement_filter
from scipy.special import softmax
from sklearn.datasets import load_digits

from hedgerow.aggregation.step import Stepper
from hedgerow.aggregation.updates import Updates
from hedgerow.strategies import RoundContext, make_rule
from hedgerow.strategies.agreement_filter import COPIED, LONG, OPPOSED

WIDTH = 30
# Each gives the attackers' rows from their own honest ones, the others' and the round.
ATTACKS = {
    "none": lambda own, honest, t: own,
    "reverses": lambda own, honest, t: -100 * honest.mean(axis=0),
    "opposes one client": lambda own, honest, t: -0.3 * honest[0] + 0.01 * own,
    "helps and drifts": lambda own, honest, t: 30 * honest.mean(axis=0) + 20 * np.eye(WIDTH)[1],
    "agrees, then turns": lambda own, honest, t: 1e6 * own * (1 if t < 10 else -1),
    "sends nothing": lambda own, honest, t: 0 * own,
}


def advance(rule, rows, counts=None, own=None):
    if own is not None:
        rule.reference = torch.from_numpy(own)
    matrix = torch.from_numpy(np.array(list(rows.values())))
    step = rule.propose(matrix, ids=list(rows), context=RoundContext(samples=counts or {}))
    rule.adopt_state(step.state)
    return step


def parts_in(update, rows):
    """How much of each row the update holds. A row that is a combination of the others gives 0."""
    directions = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)
    ranks = [np.linalg.matrix_rank(np.delete(directions, k, axis=0), 1e-6) for k in range(len(rows))]
    parts = np.linalg.lstsq(directions.T, update.numpy(), rcond=1e-9)[0] / np.linalg.norm(rows, axis=1).clip(1e-300)
    return np.where(np.array(ranks) < np.linalg.matrix_rank(directions, 1e-6), parts, 0)


def made_up_rounds(random, attack, n, f, count, equal=False):
    """The first f clients attack and claim a million samples. Two honest ones miss each round."""
    counts = dict(enumerate([10**6] * f + (10 * 60 ** random.random(n + 2 - f)).round().tolist()))
    biases = random.choice([0.1, 0.5]) * random.normal(size=(n + 2, WIDTH)) + np.eye(WIDTH)[0]
    for t in range(count):
        ids = [*range(f), *sorted(random.choice(range(f, n + 2), n - f, replace=False).tolist())]
        rows = (biases[ids] + 0.2 * random.normal(size=(n, WIDTH))) * 0.9**t
        rows[f:] *= np.sqrt([counts[k] for k in ids[f:]])[:, None] / 10
        rows[:f] = ATTACKS[attack](rows[:f], rows[f:], t)
        own = np.eye(WIDTH)[0] + 0.2 * random.normal(size=WIDTH)
        yield dict(zip(ids, rows, strict=True)), dict.fromkeys(counts, 1) if equal else counts, own


@pytest.mark.parametrize("spec", ["agreement-filter", "validated"])
@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize(("n", "f"), [(4, 1), (9, 3)])
def test_it_follows_a_plain_implementation(spec, attack, n, f):
    made = made_up_rounds(np.random.default_rng([n, len(attack)]), attack, n, f, 25)
    rounds = [(rows, counts, own if spec == "validated" else None) for rows, counts, own in made]
    rule = make_rule(spec, f=f)
    for given, expected in zip(rounds, agreement_filter(rounds, f), strict=True):
        assert_close(advance(rule, *given).update.numpy(), expected, 1e-6)


@pytest.mark.parametrize("spec", ["agreement-filter", "validated"])
@pytest.mark.parametrize("seed", range(24))
def test_no_update_or_claim_takes_the_result_or_a_share_past_its_bound(spec, seed):
    random = np.random.default_rng(seed)
    f = int(random.integers(1, 6))
    n, longest, rule = 2 * f + int(random.integers(1, 9)), 0, make_rule(spec, f=f)
    for rows, counts, own in made_up_rounds(random, list(ATTACKS)[seed % 6], n, f, 20, equal=seed >= 12):
        step = advance(rule, rows, counts, own if spec == "validated" else None)
        claims = np.array([counts[k] for k in rows]) / np.median([counts[k] for k in rows])
        sizes = claims.clip(1, min(20, 20 / f * claims[f:].max()))
        longest = max(longest, *(np.linalg.norm(row) for k, row in rows.items() if k >= f))
        assert step.update.norm() <= 1.5 * sizes.max() * longest * (1 + 1e-9)
        assert (
            parts_in(step.update, np.array(list(rows.values()))) <= (2 if seed >= 12 else 4) * sizes / n + 1e-6
        ).all()
        assert len(step.reasons) <= n // 2


X, Y = load_digits(return_X_y=True)
X = X / 16


def federate(sizes, rounds, spec="recommended", f=1, seed=0, labels=None, forge=None, claim=None):
    """Each client makes one pass over its rows, and the first f may be faulty. The accuracy, and each outcome."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(Y))
    test, shares = order[-300:], np.split(order[: sum(sizes)], np.cumsum(sizes)[:-1])
    stepper = Stepper(make_rule(spec, f=f), spec == "mean", np.inf, 1, 0)
    model, outcomes = np.zeros((64, 10)), []
    counts = dict(enumerate(sizes)) | dict.fromkeys(range(f) if claim else (), claim)
    for _ in range(rounds):
        rows = []
        for client, share in enumerate(shares):
            local, y = model, labels(Y) if labels and client < f else Y
            for batch in np.array_split(random.permutation(share), len(share) // 10):
                local = local - 0.01 * X[batch].T @ (softmax(X[batch] @ local, axis=1) - np.eye(10)[y[batch]])
            rows.append((local - model).ravel())
        rows = np.array(rows)
        rows[:f] = forge(rows[:f], rows[f:], model.ravel()) if forge else rows[:f]
        updates = Updates(list(counts), torch.from_numpy(rows), counts)
        outcomes.append(stepper.step(updates, torch.from_numpy(model.ravel()), model.size))
        model = model + outcomes[-1].change.numpy().reshape(model.shape)
    return ((X[test] @ model).argmax(axis=1) == Y[test]).mean(), outcomes


UNEVEN = [20, 30, 50, 80, 1200]


def test_a_large_honest_client_is_used_though_clients_are_not_weighted():
    accuracy, outcomes = federate(UNEVEN, 5)
    assert accuracy > federate(UNEVEN, 5, "mean")[0] - 0.02 > federate(UNEVEN, 5, "steering-filter")[0]
    assert not any(outcome.reasons for outcome in outcomes)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("sizes", "f"), [([450] * 3, 1), ([140] * 10, 3)])
def test_nobody_is_doubted_among_honest_clients_with_like_data(sizes, f, seed):
    assert not any(outcome.reasons for outcome in federate(sizes, 20, f=f, seed=seed)[1])


@pytest.mark.parametrize("labels", [lambda y: (y + 1) % 10, lambda y: 0 * y])
@pytest.mark.parametrize("sizes", [[200] * 5, [1000, 40, 60, 100, 200]])
def test_wrong_labels_lose_their_weight_and_are_named_even_at_the_largest_client(sizes, labels):
    accuracy, outcomes = federate(sizes, 15, labels=labels)
    assert accuracy > federate(sizes[1:], 15, "mean")[0] - 0.03
    assert outcomes[-1].reasons == {0: OPPOSED} and outcomes[-1].trust[0] < 0.02


def unit(vector):
    return vector / (np.linalg.norm(vector) or 1)


@pytest.mark.parametrize(
    "forge",
    [
        lambda own, honest, model: -3 * honest.mean(axis=0),
        lambda own, honest, model: -0.5 * honest[-1],
        lambda own, honest, model: 6 * np.linalg.norm(own) * (unit(honest.mean(axis=0)) - unit(model)),
    ],
    ids=["reverses", "frames the largest", "agrees while it shrinks the model"],
)
def test_a_false_claim_does_not_carry_an_attack(forge):
    sizes = [100, 60, 100, 200, 600]
    accuracy, outcomes = federate(sizes, 15, forge=forge, claim=10**9)
    assert accuracy > federate(sizes, 15)[0] - 0.05
    assert outcomes[-1].reasons.keys() <= {0}


def test_a_claim_that_suddenly_grows_buys_next_to_nothing():
    random, rule = np.random.default_rng(0), make_rule("recommended", f=1)
    for claim in [10] * 5 + [10**6]:
        rows = 1 + 0.1 * random.normal(size=(5, 50))
        step = advance(rule, dict(enumerate(rows)), {0: claim, 1: 10, 2: 10, 3: 10, 4: 10})
    assert parts_in(step.update, rows)[0] == pytest.approx(1.1 / 5.1, abs=0.01)


def test_many_clients_with_one_label_on_every_row_do_not_take_the_model_over():
    assert federate([70] * 20, 15, f=8, labels=lambda y: 0 * y)[0] > federate([70] * 12, 15, "mean")[0] - 0.03


def test_the_reason_fits_the_fault():
    assert federate([200] * 5, 3, forge=lambda own, honest, model: 30 * own)[1][-1].reasons == {0: LONG}
    random, rule = np.random.default_rng(0), make_rule("recommended", f=4)
    for _ in range(30):
        rows = 0.5 + random.normal(size=(12, 1000))
        step = advance(rule, dict(enumerate(rows[[0, 0, 0, *range(3, 12)]])))
    assert step.reasons == dict.fromkeys(range(3), COPIED)


def test_an_update_that_is_not_finite_counts_against_f_and_a_missing_one_does_not():
    assert federate([450] * 3, 5, forge=lambda own, honest, model: np.nan * own)[0] > 0.88
    silent = Updates([1, 2], torch.eye(2), dropped={0: "no reply"})
    assert (
        "at least 3" in Stepper(make_rule("recommended", f=1), False, 5, 1, 0).step(silent, torch.zeros(2), 2).skipped
    )


def test_clients_count_alike_without_counts_and_weight_cap_still_limits_a_share():
    rows = 1 + 0.1 * torch.randn(5, 50, generator=torch.Generator().manual_seed(0))

    def largest_share(samples, weighted=False, cap=5):
        stepper = Stepper(make_rule("recommended", f=1), weighted, cap, 1, 0)
        outcome = stepper.step(Updates(list(range(5)), rows, samples), torch.zeros(50), 50)
        assert list(outcome.trust.values()) == pytest.approx([0.2] * 5)
        return round(parts_in(outcome.change, rows.numpy())[4], 4)

    counts = {0: 10, 1: 10, 2: 10, 3: 10, 4: 10**6}
    assert largest_share({}) == largest_share({4: 10**6}) == pytest.approx(1 / 5)
    assert largest_share(counts) == pytest.approx(20 / 24, abs=1e-3)
    assert largest_share(counts, weighted=True, cap=2) == pytest.approx(2 / 6, abs=1e-3)

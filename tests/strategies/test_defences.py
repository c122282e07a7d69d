"""The defences beyond the study."""

import numpy as np
import pytest
import reference_defences as reference
import references
import torch
from flwr.server.strategy.aggregate import aggregate_bulyan, aggregate_krum
from matrices import LIMIT, assert_close, updates
from reference_defences import DEFENCES

from hedgerow.common.errors import InputError
from hedgerow.strategies import ledger, make_rule
from hedgerow.strategies.insight import trial

pytestmark = pytest.mark.usefixtures("backend")
UNBOUNDED = ("momentum", "bucketing", "nnm")


def apply(spec, x, f=4, **options):
    rule = make_rule(spec, f=f)
    rule.reference = torch.from_numpy(x[-1])
    return rule.aggregate(torch.from_numpy(x), **options)


@pytest.mark.parametrize("name", DEFENCES)
@pytest.mark.parametrize(("n", "d", "f"), [(21, 120, 4), (20, 51, 3), (11, 30, 2), (13, 40, 0)])
def test_matches_reference(name, n, d, f):
    for seed in range(2):
        x = updates(seed, n, d, f)
        result = apply(name, x, f)
        assert_close(result.update, DEFENCES[name](x.astype(np.float64), f), 1e-5)
        assert result.trust.min() >= 0 and result.trust.sum() == pytest.approx(1)


@pytest.mark.parametrize("name", DEFENCES)
def test_named_rows_may_come_in_any_order(name):
    x, order = updates(0), np.r_[np.random.default_rng(0).permutation(20), 20]
    plain, shuffled = apply(name, x), apply(name, x[order], ids=order)
    assert torch.equal(plain.update, shuffled.update) and np.array_equal(plain.trust[order], shuffled.trust)


@pytest.mark.parametrize("name", sorted(DEFENCES.keys() - {"clipping"}))
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**110, 0.0])
def test_scales_with_tiny_huge_and_zero_updates(name, scale):
    assert_close(apply(name, updates(1) * scale).update, apply(name, updates(1)).update.double() * scale)


@pytest.mark.parametrize("name", [*sorted(DEFENCES.keys() - {*UNBOUNDED}), "nnm+median", "centered-clipping:tau=auto"])
def test_influence_is_bounded_up_to_the_float32_limit(name):
    x = updates(0, f=4)
    x[:4] = np.sign(x[:1]) * LIMIT
    assert np.linalg.norm(apply(name, x).update.numpy() - x[4:].mean(axis=0)) < np.linalg.norm(x[4:], axis=1).max()


@pytest.mark.parametrize("name", DEFENCES)
def test_refuses_values_that_are_not_finite(name):
    x = updates(0)
    x[7, 11] = np.nan
    with pytest.raises(InputError, match="finite"):
        apply(name, x)


def test_a_chain_applies_its_links_in_order_and_follows_clients_by_id():
    rule, momenta = make_rule("momentum:beta=0.5+arc+nnm+geomed", f=4), np.zeros((30, 300))
    for seed in range(4):
        x, ids = updates(seed), np.random.default_rng(seed).choice(30, 21, replace=False)
        momenta[ids] = (momenta[ids] + x) / 2
        assert_close(rule(x, ids=ids), references.geomed(reference.nnm(reference.arc(momenta[ids], 4), 4)), 1e-5)


def test_dnc_looks_at_a_sample_of_the_coordinates():
    x = updates(0, f=0)
    assert_close(apply("dnc:coordinates=9", x).update, reference.dnc(x.astype(np.float64), 4, 9))


@pytest.mark.parametrize(("n", "f"), [(7, 1), (12, 2), (21, 4)])
def test_multi_krum_and_bulyan_match_flowers(n, f):
    x = updates(0, n, 40, f=0)
    replies = [([row], 1) for row in x.astype(np.float64)]
    assert_close(apply("multi-krum", x, f).update, aggregate_krum(replies, f, n - f)[0])
    assert_close(apply("multi-krum:m=3", x, f).update, aggregate_krum(replies, f, 3)[0])
    assert_close(apply("bulyan", x, f).update, aggregate_bulyan(replies, f, aggregate_krum, to_keep=0)[0])


def test_dnc_keeps_only_the_updates_that_every_draw_keeps():
    # Each of the first two clients stands out in one coordinate, and a draw sees only one coordinate.
    x = np.array([[90, 0], [0, 90], [1, 2], [2, 3], [3, 1], [1, 1], [2, 2], [3, 3], [2, 2]], dtype=np.float32)
    assert_close(apply("dnc:coordinates=1,iterations=8", x, f=1).update, x[2:].mean(axis=0))


@pytest.mark.parametrize("n", [20, 64])
def test_signguard_can_follow_its_authors_code(n):
    x = updates(0, n, 3000)
    result = apply("signguard:authors_code=true", x).update
    assert_close(result, reference.signguard(x.astype(np.float64), authors_code=True))
    assert not torch.allclose(result, apply("signguard", x).update)
    assert not apply("signguard:authors_code=true", 0 * x[:3, :1], f=1).update.any()


def test_the_self_tuning_radius_is_the_median_distance():
    x, centre = updates(0).astype(np.float64), 0.0
    for _ in range(5):
        centre = references.centered_clipping(x, centre, np.median(np.linalg.norm(x - centre, axis=1)), 1)
    assert_close(make_rule("centered-clipping:tau=auto")(x), centre)


def test_five_debts_follows_its_recipe_and_turns_attackers_down():
    random, rule, rounds = np.random.default_rng(0), make_rule("five-debts", f=3), []
    own = random.normal(size=(13, 40)) + 1
    for _ in range(40):
        rounds.append(own + random.normal(size=(13, 40)) + random.normal(size=40))
        rounds[-1][:3] = -rounds[-1][3:].mean(axis=0)
    for x, expected in zip(rounds, reference.five_debts(rounds, 3), strict=True):
        tried, result = trial(rule, torch.from_numpy(x), range(13)), rule.aggregate(torch.from_numpy(x))
        assert_close(result.update, expected)
        assert torch.equal(tried, result.update)
    assert result.trust[:3].sum() < 0.001


@pytest.mark.parametrize(("opposers", "turned_down"), [(0, 3), (1, 2)])
def test_five_debts_seeks_the_attackers_not_yet_found_among_the_long(opposers, turned_down):
    random, rule, rounds = np.random.default_rng(1), make_rule("five-debts", f=3), []
    for _ in range(120):
        rounds.append(random.normal(size=(13, 400)) + random.normal(size=400))
        rounds[-1][-4:] *= np.array([[3], [10], [40], [60]])
        rounds[-1][:opposers] = -rounds[-1][1:9].mean(axis=0)
    for x, expected in zip(rounds, reference.five_debts(rounds, 3), strict=True):
        assert_close((result := rule.aggregate(torch.from_numpy(x))).update, expected)
    low = np.flatnonzero(result.trust < 0.3 * result.trust.max())
    assert low.tolist() == [*range(opposers), *range(13 - turned_down, 13)]


def test_five_debts_remembers_a_bounded_number_of_clients_with_any_ids(monkeypatch):
    monkeypatch.setattr(ledger, "CAPACITY", 30)
    first, second = make_rule("five-debts", f=4), make_rule("five-debts", f=4)
    for seed in range(5):
        first(updates(seed), ids=(ids := [2**64 - 1 - 5 * seed - k for k in range(21)]))
    assert len(first.state()["debts.ids"]) == 30
    second.restore(first.state())
    assert np.array_equal(first(updates(9), ids=ids), second(updates(9), ids=ids))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bulyan", "at least 23 clients"),
        ("bucketing:size=3+median", "at least 31 clients"),
        ("median+nnm", "must end a chain"),
        ("nnm+momentum+mean", "must start a chain"),
        ("bucketing+recommended", "hides who is who"),
        ("arc+", "no name beside it"),
        ("fltrust", "the server's own update"),
    ],
)
def test_impossible_defences(spec, message):
    with pytest.raises(InputError, match=message):
        make_rule(spec, f=5)(updates(0))

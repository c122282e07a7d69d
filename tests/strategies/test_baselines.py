"""The published baselines: FLAME, FoolsGold, FLDetector, Robust Learning Rate, LASA, MDA, SMEA and MoNNA."""

import numpy as np
import pytest
import reference_baselines as reference
import torch
from matrices import LIMIT, assert_close, updates
from reference_baselines import BASELINES

from hedgerow.common.errors import InputError
from hedgerow.common.tensors import pack, unpack
from hedgerow.numerics.sparse import magnitude_floors
from hedgerow.strategies import RoundContext, make_rule

EAGER = "fldetector:start=2,window=3"
SPECS = [*BASELINES, EAGER]
UNBOUNDED = ("foolsgold", "robust-learning-rate")
LAYERS = {"a": slice(0, 150), "empty": slice(150, 150), "b": slice(150, 153), "c": slice(153, 300)}


def aggregate(spec, x, f=3, **options):
    return make_rule(spec, f=f).aggregate(torch.from_numpy(x), **options)


def smooth_rounds(seed, count, n=12, d=30):
    """Clients who descend quadratics whose minima differ."""
    random = np.random.default_rng(seed)
    minima, model, curvature = random.normal(size=(n, d)) + 3, np.zeros(d), random.uniform(0.2, 1, d)
    for _ in range(count):
        yield (x := curvature * (minima - model) + 0.02 * random.normal(size=(n, d)))
        model = model + 0.1 * np.median(x, axis=0)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("name", BASELINES)
def test_matches_reference(name):
    for seed, (n, d, f) in enumerate([(12, 120, 3), (11, 51, 2), (9, 7, 4), (13, 40, 0)]):
        x = updates(seed, n, d, f)
        result = aggregate(name, x, f)
        assert_close(result.update, BASELINES[name](x.astype(np.float64), f), 1e-5)
        assert result.trust.min() >= 0 and result.trust.sum() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(40))
def test_the_searches_find_the_best_subset_among_ties_twins_and_outliers(seed):
    random = np.random.default_rng(seed)
    n = random.integers(3, 11)
    f, x = random.integers(1, (n + 1) // 2), random.integers(-3, 4, (n, random.integers(1, 12))).astype(float)
    x[:f] = [x[:f], x[0], x[0] * 1e30, x[:f] * 10.0 ** random.integers(30, size=(f, 1))][seed % 4]
    assert_close(aggregate("mda", x, f).update, reference.mda(x, f))
    chosen = x[aggregate("smea", x, f).trust > 0]
    least = min(map(reference.top_variance, reference.subsets(x, f)))
    assert len(chosen) == n - f and reference.top_variance(chosen) == pytest.approx(least)


@pytest.mark.parametrize("name", ["mda", "smea"])
def test_the_searches_are_exact_in_a_round_cloud_far_from_the_origin(name):
    x = np.random.default_rng(0).normal(size=(14, 300)) + 1e6
    assert_close(aggregate(name, x, 4).update - 1e6, BASELINES[name](x, 4) - 1e6)


def test_smea_prunes_nothing_better_among_the_15504_subsets_of_20_clients():
    x = np.random.default_rng(1).normal(size=(20, 25))
    x[:5] = x[5:].mean(axis=0) - 0.5 * x[5:].std(axis=0)
    assert_close(aggregate("smea", x, 5).update, reference.smea(x, 5))


def test_mda_needs_no_list_of_subsets():
    x = updates(0, 100, 50, 40)
    assert np.flatnonzero(aggregate("mda", x, 40).trust).tolist() == list(range(40, 100))


def test_monna_pivots_on_the_trusted_client_while_it_replies():
    x, ids = updates(0, 11, 20, 3), range(100, 111)
    assert_close(aggregate("monna:client=101", x, ids=ids).update, reference.monna(x, 3, pivot=1))
    assert_close(aggregate("monna:client=1", x, ids=ids).update, reference.monna(x, 3))


def test_flame_keeps_hdbscans_cluster_and_draws_new_noise_each_round():
    rule, random = make_rule("flame:noise=0.05"), np.random.default_rng(0)
    for number in range(1, 30):
        x = random.normal(size=(random.integers(3, 25), 4)) + random.normal(size=4)
        assert_close(rule(x), reference.flame(x, 0.05, number))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("lasa", {}),
        ("lasa:sparsity=0,clip=false", {"sparsity": 0, "clipped": False}),
        ("lasa:sparsity=0.9,magnitude=2,direction=0.5", {"sparsity": 0.9, "radii": (2, 0.5)}),
        ("lasa:magnitude=1e-6,direction=1e-6", {"radii": (1e-6, 1e-6)}),
    ],
)
def test_lasa_judges_each_layer_alone(spec, options):
    x, layers = updates(0, 20), [layer for layer in LAYERS.values() if layer.stop > layer.start]
    x[np.random.default_rng(0).random(x.shape) < np.linspace(0, 0.6, 20)[:, None]] = 0
    step = make_rule(spec).propose(torch.from_numpy(x), context=RoundContext(layers=LAYERS))
    assert_close(step.update, reference.lasa(x.astype(np.float64), layers, **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_floor_of_a_row_is_its_kth_magnitude_whatever_its_zeros_and_ties(dtype):
    x = torch.tensor([[0, -0.0, 3, -1, 2], [0, 0, 0, 0, 0], [-2, 2, 2, 1e-40, LIMIT]], dtype=dtype)
    for dropped in range(5):
        assert torch.equal(magnitude_floors(x, dropped), x.abs().sort().values[:, dropped])


def test_lasa_refuses_layers_that_do_not_cover_the_updates():
    with pytest.raises(InputError, match="layers of 300 values in all, for updates of 301"):
        make_rule("lasa").propose(torch.ones(5, 301), context=RoundContext(layers=LAYERS))


@pytest.mark.parametrize(("spec", "first", "kappa"), [("foolsgold", 0, 1), ("foolsgold:last_layers=1,kappa=2", 153, 2)])
def test_foolsgold_follows_sampled_clients_by_id(spec, first, kappa):
    rule, sums = make_rule(spec), np.zeros((30, 300))
    for seed in range(5):
        x, ids = updates(seed), np.random.default_rng(seed).choice(30, 21, replace=False)
        sums[ids] += x
        step = rule.propose(torch.from_numpy(x), ids=ids, context=RoundContext(layers=LAYERS))
        rule.adopt_state(step.state)
        assert_close(step.update, reference.foolsgold(x, sums[ids, first:], kappa), 1e-5)


def test_foolsgold_finds_colluders_whom_one_round_and_a_huge_update_would_hide():
    random, rule = np.random.default_rng(0), make_rule("foolsgold")
    goals = random.normal(size=(10, 200))
    goals[:3] = goals[0]
    rule((goals + 1e30 * random.normal(size=(10, 200)) * (np.arange(10) < 3)[:, None]).astype(np.float32))
    trusts = [rule.aggregate(torch.tensor(goals + 3 * random.normal(size=(10, 200))).float()).trust for _ in range(60)]
    assert trusts[0][:3].sum() > 0.25 and trusts[-1][:3].sum() == 0


@pytest.mark.parametrize(("base", "trim"), [("median", None), ("trimmed-mean", 1), ("mean", 0)])
def test_fldetector_predicts_as_bfgs_does_and_finds_the_erratic(base, trim):
    rounds, rule = list(smooth_rounds(0, 16)), make_rule(f"fldetector:window=3,start=5,base={base}", f=1)
    for number, x in enumerate(rounds[8:]):
        x[:3] += 0.3 * np.random.default_rng(number).normal(size=x[:3].shape)
    for x, (expected, bad, distances) in zip(rounds, reference.fldetector(rounds, 3, 5, trim), strict=True):
        update, trust = rule.aggregate(torch.from_numpy(x))
        assert_close(update, expected)
        assert not trust[bad].any()
        if distances:
            assert_close([rule.state()[f"errors.{k}"] for k in range(12)], 12 * np.transpose(distances))
    assert np.flatnonzero(bad).tolist() == [0, 1, 2]


def test_fldetector_does_not_blame_the_absent_or_the_new():
    rule, random, trust = make_rule("fldetector:start=8,window=3,base=mean"), np.random.default_rng(0), []
    for x in smooth_rounds(1, 30, n=16):
        ids = np.r_[0, 1, 2 + random.choice(14, 10, replace=False)]
        x[:2] += 3 * random.normal(size=x[:2].shape)
        trust.append(rule.aggregate(torch.from_numpy(x[ids]), ids=ids).trust)
    assert not np.array(trust)[8:, :2].any() and np.array(trust)[8:, 2:].all()
    assert rule.aggregate(torch.from_numpy(x), ids=[*range(15), 99]).trust[-1] > 0


def test_fldetector_forgets_a_huge_update():
    plain, troubled = make_rule(EAGER), make_rule(EAGER)
    for number, x in enumerate(smooth_rounds(2, 25)):
        x = x.astype(np.float32)
        expected, x[0] = plain(x), 1e30 if number == 5 else x[0]
        actual = troubled(x)
        assert np.abs(actual).max() < 10
    assert_close(actual, expected)


@pytest.mark.parametrize("spec", ["flame", "foolsgold", EAGER])
def test_resumes_exactly_with_sampled_clients(spec):
    whole, saved = make_rule(spec), None
    for seed in range(8):
        x, ids = updates(seed), [2**64 - 1 - int(k) for k in np.random.default_rng(seed).choice(30, 21, replace=False)]
        resumed = make_rule(spec)
        if saved:
            resumed.restore(unpack(saved, torch.device("cpu")))
        assert np.array_equal(whole(x, ids=ids), resumed(x, ids=ids))
        saved = pack(resumed.state())


@pytest.mark.parametrize("spec", SPECS)
def test_named_rows_may_come_in_any_order(spec):
    x, order = updates(0, 13, f=3).round(), np.random.default_rng(0).permutation(13)
    plain, shuffled = aggregate(spec, x), aggregate(spec, x[order], ids=order)
    assert torch.equal(plain.update, shuffled.update) and np.array_equal(plain.trust[order], shuffled.trust)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**110, 0.0])
def test_scales_with_tiny_huge_and_zero_updates(spec, scale):
    plain, scaled = make_rule(spec, f=3), make_rule(spec, f=3)
    for seed in range(4):
        x = updates(seed, 13, f=3)
        assert_close(scaled(x * scale), plain(x).astype(np.float64) * scale)


@pytest.mark.parametrize("spec", [spec.replace("flame", "flame:noise=0") for spec in SPECS])
@pytest.mark.parametrize("n", [1, 2, 7])
def test_equal_updates_come_back_as_they_are(spec, n):
    rule, x = make_rule(spec, f=n // 4), np.tile(np.float32([2, -2, 2, 2]), (n, 1))
    for _ in range(5):
        update, trust = rule.aggregate(torch.from_numpy(x))
        assert_close(update, x[0])
        assert trust.sum() == pytest.approx(1)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("spec", SPECS)
def test_stays_finite_up_to_the_float32_limit_and_bounded_where_it_says(spec):
    rule = make_rule(spec, f=3)
    for seed, sign in enumerate([1, 1, -1, 1]):
        x = updates(seed, 13, f=3)
        x[:3] = sign * LIMIT
        assert np.isfinite(update := rule(x)).all() and all(value.isfinite().all() for value in rule.state().values())
        assert spec in UNBOUNDED or np.linalg.norm(update - x[3:].mean(axis=0)) < np.linalg.norm(x[3:], axis=1).max()


@pytest.mark.parametrize("name", BASELINES)
def test_refuses_values_that_are_not_finite(name):
    x = updates(0, 13)
    x[7, 11] = np.nan
    with pytest.raises(InputError, match="finite"):
        aggregate(name, x)


@pytest.mark.parametrize(
    ("spec", "n", "message"),
    [
        ("mda:f=51", 200, "at most 50"),
        ("smea:f=6", 30, "past its limit"),
        ("arc+smea:f=500", 1001, "past its limit"),
        ("robust-learning-rate", 9, "needs f or theta"),
        ("robust-learning-rate:theta=10", 9, "at least 10 clients"),
        ("fldetector:base=trimmed-mean", 9, "needs f"),
        ("bucketing+foolsgold", 9, "hides who is who"),
        ("bucketing+monna:client=1,f=1", 9, "hides who is who"),
    ],
)
def test_refusals(spec, n, message):
    with pytest.raises(InputError, match=message):
        make_rule(spec)(updates(0, n, 3))

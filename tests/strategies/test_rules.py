import itertools
from pathlib import Path

import numpy as np
import pytest
import references
import torch
from matrices import LIMIT, assert_close, updates
from reference_baselines import BASELINES
from reference_defences import DEFENCES
from references import REFERENCES

from hedgerow.common.errors import InputError
from hedgerow.numerics.order_statistics import sorting_network
from hedgerow.numerics.running_median import RunningMedian
from hedgerow.strategies import RULES, make_rule

NAMES = list(REFERENCES)
BOUNDED = [name for name in NAMES if name not in ("mean", "clustering")]


pytestmark = pytest.mark.usefixtures("backend")


def test_every_rule_has_a_reference_or_a_test_file_of_its_own():
    own = {name for name, rule in RULES.items() if rule.__module__.startswith("hedgerow.")}
    files = {name for name in own if Path(__file__).with_name(f"test_{name.replace('-', '_')}.py").exists()}
    assert own == {*REFERENCES, *DEFENCES, *BASELINES, *files}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("n", "d", "f"), [(21, 300, 5), (20, 9001, 5), (7, 3, 2), (13, 40, 0)])
def test_matches_reference(name, n, d, f):
    for seed in range(3):
        x = updates(seed, n, d, f)
        assert_close(make_rule(name, f=f)(x), REFERENCES[name](x.astype(np.float64), f), 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_order_of_clients_does_not_matter(name):
    for seed in range(5):
        x, order = torch.from_numpy(updates(seed, n=20)), np.random.default_rng(seed).permutation(20)
        plain, shuffled = make_rule(name, f=5).aggregate(x), make_rule(name, f=5).aggregate(x[order])
        assert_close(shuffled.update, plain.update)
        np.testing.assert_allclose(shuffled.trust, plain.trust[order], atol=1e-6)
        named = make_rule(name, f=5).aggregate(x[order], ids=order)
        assert torch.equal(named.update, plain.update)
        assert np.array_equal(named.trust, plain.trust[order])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scale", [2.0**-110, 2.0**110])
def test_scales_with_tiny_and_huge_updates(name, scale):
    lengths = {"autogm": f":lambda={2 * scale}"}
    x = updates(1)
    assert_close(make_rule(name + lengths.get(name, ""), f=5)(x * scale), make_rule(name, f=5)(x).astype(float) * scale)


@pytest.mark.parametrize("name", ["mean", "krum", "geomed", "autogm", "median", "trimmed-mean"])
def test_nearly_equal_updates_keep_their_differences(name):
    # In float64 the result has the digits to show an error in the differences.
    x = updates(2).astype(np.float64) * 2.0**-20
    spec = name + (f":lambda={2.0**-19}" if name == "autogm" else "")
    assert_close(make_rule(spec, f=5)(x + 1000) - 1000, make_rule(spec, f=5)(x), 1e-5)


def test_krum_tells_apart_updates_that_differ_in_the_last_bit():
    for seed in range(10):
        x = (1000 + np.random.default_rng(seed).integers(-3, 4, (20, 2000)) * 2.0**-14).astype(np.float32)
        x[:5] = LIMIT
        assert np.array_equal(make_rule("krum", f=5)(x), references.krum(x.astype(np.float64), 5))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [0.0, 1e-42, 0.25])
def test_identical_updates_come_back(name, value):
    x = torch.full((20, 50), value)
    result = make_rule(name, f=5).aggregate(x)
    assert_close(result.update, x[0])
    assert result.trust.min() >= 0 and result.trust.sum() == pytest.approx(1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("factor", [-0.5, 1.0, -100.0])
def test_duplicated_attackers(name, factor):
    x = updates(3)
    x[:5] = factor * x[5:].mean(axis=0)
    assert_close(make_rule(name, f=5)(x), REFERENCES[name](x.astype(np.float64), 5), 1e-5)


@pytest.mark.parametrize("name", BOUNDED)
def test_influence_is_bounded_up_to_the_float32_limit(name):
    for seed in range(4):
        x = updates(seed, n=20)
        signs = np.sign(x[:5]) if seed % 2 else np.sign(x[:1])
        results = []
        for size in (1e12, LIMIT):
            x[:5] = signs * size
            results.append(make_rule(name, f=5)(x))
        assert np.linalg.norm(results[1] - x[5:].mean(axis=0)) < np.linalg.norm(x[5:], axis=1).max()
        assert_close(results[1], results[0], 1e-5)


@pytest.mark.parametrize("name", ["mean", "clustering"])
def test_unbounded_rules_do_not_overflow(name):
    x = np.abs(updates(0))
    x[:12] = LIMIT
    assert_close(make_rule(name)(x), REFERENCES[name](x.astype(np.float64), 0))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_refuses_values_that_are_not_finite(name, value):
    x = updates(0)
    x[7, 11] = value
    with pytest.raises(InputError, match="finite"):
        make_rule(name, f=5)(x)


@pytest.mark.parametrize("name", NAMES)
def test_weights_rescale_the_rows_and_leave_the_input_alone(name):
    x, weights = updates(4), np.random.default_rng(0).integers(50, 100, 21)
    given = torch.tensor(x)
    result = make_rule(name, f=5)(given, weights=weights)
    assert_close(result, REFERENCES[name](x * (21 * weights / weights.sum())[:, None], 5), 1e-5)
    assert np.array_equal(given, x)


@pytest.mark.parametrize("name", NAMES)
def test_restored_state_continues_exactly(name):
    first, second = make_rule(name, f=5), make_rule(name, f=5)
    for seed in range(3):
        first(updates(seed) * (seed + 1))
    second.restore(first.state())
    assert np.array_equal(first(updates(9) * 9), second(updates(9) * 9))


def test_rules_with_memory_follow_their_references_over_rounds():
    centered, clipped = make_rule("centered-clipping:tau=3,iterations=2"), make_rule("clipped-clustering")
    centre, history = 0.0, []
    for seed in range(6):
        x = updates(seed).astype(np.float64) * (seed + 1)
        centre = references.centered_clipping(x, centre, tau=3, iterations=2)
        assert_close(centered(x), centre)
        assert_close(clipped(x), references.clipped_clustering(x, history))
        history += np.linalg.norm(x, axis=1).tolist()


def test_parameters_change_the_formula():
    x = np.random.default_rng(5).normal(size=(21, 3))
    assert_close(make_rule("krum:f=2,power=4")(x), references.krum(x, 2, power=4))
    assert_close(make_rule("autogm:lambda=20")(x), references.autogm(x, 20), 1e-5)
    assert_close(make_rule("clustering:linkage=complete")(x), references.clustering(x, "complete"))
    capped = references.clustering(np.array([references.clip(row, 0.1) for row in x]))
    assert_close(make_rule("clipped-clustering:max_tau=0.1")(x), capped)


def test_geomed_of_a_triangle_is_its_fermat_point():
    assert_close(make_rule("geomed")(np.array([[-1.0, 0], [1, 0], [0, 5]])), [0, 3**-0.5])
    assert_close(make_rule("geomed")(np.array([[-1.0, 0], [1, 0], [0, 0.5]])), [0, 0.5])


def test_clustering_drops_zero_updates_and_breaks_ties_by_tightness():
    x = np.abs(updates(0))
    x[:5] = 0
    assert_close(make_rule("clustering")(x), x[5:].mean(axis=0))
    halves = np.array([[1, 0.3], [1, -0.3], [-1, 0.1], [-1, -0.1]])
    for order in itertools.permutations(range(4)):
        assert_close(make_rule("clustering")(halves[list(order)]), [-1, 0])


def test_trust_is_each_rows_share_of_the_kept_values():
    x = torch.tensor([[0.0, 7], [1, 7], [2, 7], [3, 7], [9, 7]])
    trust = make_rule("trimmed-mean", f=1).aggregate(x).trust
    np.testing.assert_allclose(trust, (np.array([0, 1, 1, 1, 0]) / 3 + 1 / 5) / 2)


@pytest.mark.parametrize(("name", "fewest"), [("krum", 13), ("trimmed-mean", 11), ("median", 11), ("geomed", 11)])
def test_bound_on_f(name, fewest):
    assert make_rule(name, f=5)(updates(0, n=fewest)).shape == (300,)
    with pytest.raises(InputError, match=f"at least {fewest} clients"):
        make_rule(name, f=5)(updates(0, n=fewest - 1))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("krum", "needs f"),
        ("kurm", "did you mean 'krum'"),
        ("krum:f=-1", "f=-1 is not valid"),
        ("centered-clipping:taw=1", "did you mean 'tau'"),
        ("centered-clipping:tau=nan", "finite"),
        ("median:f", "expected key=value"),
        ("median:f=1,f=2", "twice"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(InputError, match=message):
        make_rule(spec)


@pytest.mark.parametrize("n", [*range(1, 15), 20, 33, 200])
def test_network_sorts(n):
    # A network that sorts every string of zeros and ones sorts anything.
    values = np.indices((2,) * n).reshape(n, -1) if n < 15 else np.random.default_rng(n).random((n, 500))
    expected = np.sort(values, axis=0)
    for low, high in sorting_network(n):
        values[low], values[high] = np.minimum(values[low], values[high]), np.maximum(values[low], values[high])
    assert np.array_equal(values, expected)


def test_running_median():
    random, running, seen = np.random.default_rng(0), RunningMedian(), []
    for _ in range(200):
        extra = (random.integers(0, 50, random.integers(1, 8)) * random.choice([0.01, 1, 100])).tolist()
        assert running.median_with(extra) == np.median(seen + extra)
        running = running.plus(extra)
        seen += extra
    assert sorted(running.values()) == sorted(seen)

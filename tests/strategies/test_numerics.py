"""The passes over the matrix, against plain float64 NumPy, at sizes that leave part of a block over."""

import numpy as np
import pytest
import torch
from sklearn.cluster import MeanShift, estimate_bandwidth

from hedgerow.common.errors import InputError
from hedgerow.numerics import geometry, mean_shift
from hedgerow.numerics.order_statistics import mean_near_median
from hedgerow.strategies import make_rule
from hedgerow.strategies.chain import Prepared
from hedgerow.strategies.clipping import ARC


def matrix(n, d):
    return torch.randn(n, d, generator=torch.Generator().manual_seed(n)) * torch.linspace(0.5, 2, n)[:, None]


def test_the_gram_matrix_of_many_clients(backend):
    rows = matrix(403, 2500)
    x = rows.double().numpy()
    np.testing.assert_allclose(geometry.gram(rows), x @ x.T, atol=1e-9)
    np.testing.assert_allclose(geometry.gram(rows, rows[7]), (x - x[7]) @ (x - x[7]).T, atol=1e-9)
    rows[400, 2499] = torch.inf
    with pytest.raises(InputError, match="finite"):
        geometry.gram(rows)


@pytest.mark.parametrize(("n", "outputs"), [(1, 1), (7, 3), (8, 8), (13, 13), (22, 5)])
def test_combinations_of_rows(backend, n, outputs):
    rows, shares = matrix(n, 140_003), np.random.default_rng(0).dirichlet(np.ones(n), outputs)
    expected = shares @ rows.double().numpy()
    np.testing.assert_allclose(geometry.mix(rows, shares), expected, atol=2e-6)
    np.testing.assert_allclose(geometry.combine(rows, shares[0]), expected[0], rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("n", [1, 2, 9, 12])
def test_the_mean_near_the_median_for_every_count_and_with_ties(backend, n):
    rows = (2 * matrix(n, 2100)).round()
    ordered = np.sort(rows.double().numpy(), axis=0)
    nearest = np.argsort(np.abs(ordered - np.median(ordered, axis=0)), axis=0, kind="stable")
    for count in range(1, n + 1):
        expected = np.take_along_axis(ordered, nearest[:count], axis=0).mean(axis=0)
        np.testing.assert_allclose(mean_near_median(rows, count), expected, rtol=1e-7)


@pytest.mark.parametrize("radius", [1e-3, np.min])
def test_clipping_keeps_its_digits_on_huge_rows_and_leaves_the_input_alone(backend, radius):
    rows = matrix(5, 300) * torch.tensor([1e-5, 1e-3, 1, 1e20, 1e37])[:, None]
    x = rows.double().numpy()
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    expected = x * np.minimum(1, (radius(lengths) if callable(radius) else radius) / lengths)
    np.testing.assert_allclose(geometry.clip_rows(rows, radius), expected, rtol=3e-7)
    assert np.array_equal(rows, x)


@pytest.mark.parametrize("spec", ["arc", "arc+mean", "momentum:beta=0+arc+mean"])
def test_a_clipped_mean_is_the_mean_of_the_clipped_weighted_rows(backend, spec):
    rule, rows, weights = make_rule(spec, f=2), matrix(9, 50), torch.arange(1.0, 10)
    expected = ARC(f=2).prepare(rows * weights[:, None] / 5).rows.mean(dim=0)
    for _ in range(2):
        torch.testing.assert_close(rule(rows, weights=weights), expected)
        rule.restore(rule.state())


def test_a_subclass_of_arc_is_averaged_from_its_own_rows():
    class Doubled(ARC):
        def prepare_step(self, updates, context, state):
            return Prepared(2 * ARC(f=self.f).prepare(updates).rows), state

    torch.testing.assert_close(Doubled(f=2)(matrix(9, 50)), 2 * ARC(f=2)(matrix(9, 50)))


@pytest.mark.parametrize("coordinates", [3, 100, 30_000])
def test_mean_shift_finds_scikit_learns_cluster(coordinates):
    random = np.random.default_rng(coordinates)
    for n in range(1, 25):
        counts = random.multinomial(coordinates, [0.45, 0.1, 0.45], n)
        counts[: random.integers(n // 2 + 1)] = random.multinomial(coordinates, [0.3, 0, 0.7])
        shares = counts / counts.max(axis=0).clip(1)
        bandwidth = max(estimate_bandwidth(shares, quantile=0.5), 1e-6)
        labels = MeanShift(bandwidth=bandwidth, cluster_all=False).fit_predict(shares)
        assert np.array_equal(mean_shift.largest_cluster(shares), labels == np.bincount(labels[labels >= 0]).argmax())

import numpy as np
import pytest
import references
import torch
from scipy import stats
from scipy.spatial.distance import cdist

from hedgerow.attacks import Scene, make_attack
from hedgerow.common.errors import InputError
from hedgerow.strategies import make_rule


def honest_updates(seed, n=15, d=200):
    random = np.random.default_rng(seed)
    return 2 * random.normal(size=d) + random.normal(size=(n, d)) * random.uniform(0.5, 1.5, (n, 1))


def forge(spec, honest, rule=None):
    attack = make_attack(spec)
    return attack.forge(attack.observe(torch.from_numpy(honest), Scene(20, 5, rule))).numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("epsilon", [0.5, 100])
def test_ipm_scales_the_mean_as_in_equation_5(epsilon):
    honest = honest_updates(0)
    everyone = np.vstack([honest, *[forge(f"ipm:epsilon={epsilon}", honest)] * 5])
    np.testing.assert_allclose(everyone.mean(0), (20 - 5 * (1 + epsilon)) / (20 * 15) * honest.sum(0))


def test_alie():
    honest, z = honest_updates(1), stats.norm.ppf(9 / 15)
    assert z == pytest.approx(0.2533, abs=5e-5)
    np.testing.assert_allclose(forge("alie", honest), honest.mean(0) - z * honest.std(0, ddof=1))
    np.testing.assert_allclose(forge("alie:z=1.5", honest), honest.mean(0) - 1.5 * honest.std(0, ddof=1))
    np.testing.assert_allclose(forge("alie", honest[:1]), honest[0])
    with pytest.raises(InputError, match="no default z"):
        make_attack("alie").check(Scene(20, 11))


@pytest.mark.parametrize("linkage", ["average", "complete"])
@pytest.mark.parametrize("seed", range(5))
def test_adaptive_follows_equations_12_to_15(linkage, seed):
    honest, rule = honest_updates(seed), make_rule(f"clipped-clustering:linkage={linkage}")
    earlier = honest_updates(99, n=20) * 0.9
    rule(earlier)
    members = references.larger_cluster(honest, linkage)
    between = 1 - cdist(honest[members], honest[~members], "cosine")
    e, centre = unit(honest.mean(0)), unit(np.mean([unit(row) for row in honest[members]], axis=0))
    theta = np.arccos(e @ centre)
    turn = np.arccos(between.mean() if linkage == "average" else between.min()) - 0.1
    direction = (np.cos(theta + turn) - np.sin(theta + turn) / np.tan(theta)) * e
    direction += (np.cos(turn) + np.sin(turn) / np.tan(theta)) * centre
    tau = np.median(np.linalg.norm(np.vstack([earlier, honest]), axis=1))

    forged = forge("adaptive", honest, rule)
    np.testing.assert_allclose(forged, tau * direction, atol=1e-9)
    everyone = np.vstack([honest, *[forged] * 5])
    assert rule.clipping_radius_for(np.linalg.norm(everyone, axis=1)) == pytest.approx(tau)


@pytest.mark.parametrize("honest", [np.ones((15, 9)), np.ones((1, 9)), np.array([[1.0, 0], [-0.9, 0], [1, 0]])])
def test_adaptive_is_defined_where_the_formula_is_singular(honest):
    forged = forge("adaptive", honest)
    assert np.linalg.norm(forged) == pytest.approx(np.median(np.linalg.norm(honest, axis=1)))
    assert forged @ honest.mean(0) < 0

import numpy as np
import pytest
from scipy import linalg, optimize

from hedgerow.numerics.mocha import SMOOTHING, Mocha

COUNTS, STRENGTH = np.array([6, 9, 4]), 2.0
OWNERS = np.repeat(np.arange(3), COUNTS)


def problem():
    """Clients 0 and 1 share a classifier, and client 2 has its opposite."""
    random = np.random.default_rng(0)
    x = random.normal(size=(19, 4))
    y = np.sign((x @ [2, -1, 0.5, 0] + random.normal(0, 0.7, 19)) * np.array([1, 1, -1])[OWNERS])
    return x, y, Mocha(x, y[:, None], COUNTS, STRENGTH)


def train(mocha, rounds, relate_every=0):
    random, duals = np.random.default_rng(1), []
    for number in range(1, rounds + 1):
        if relate_every and number % relate_every == 1:
            mocha.relate()
        # Uneven work, and sometimes none.
        mocha.ascend(random.integers(0, 2 * COUNTS), random)
        duals.append(mocha.objectives().dual)
    return duals


def general_solver(x, y, penalty):
    """The primal, with a slack for each sample."""

    def margins(z):
        return y * (x * z[:12].reshape(3, 4)[OWNERS]).sum(axis=1) - 1 + z[12:]

    found = optimize.minimize(
        lambda z: z[12:].sum() + STRENGTH / 2 * penalty(z[:12].reshape(3, 4)),
        np.r_[np.zeros(12), np.ones(19)],
        method="SLSQP",
        bounds=[(None, None)] * 12 + [(0, None)] * 19,
        constraints={"type": "ineq", "fun": margins},
        options={"ftol": 1e-11, "maxiter": 500},
    )
    return found.x[:12].reshape(3, 4), found.fun


def test_for_given_relations_the_gap_closes_at_the_solvers_optimum():
    x, y, mocha = problem()
    mocha.relations = np.array([[1, 0.7, -0.5], [0.7, 1, -0.4], [-0.5, -0.4, 1]])
    duals = train(mocha, 1200)
    weights, optimum = general_solver(x, y, lambda w: np.trace(w.T @ np.linalg.solve(mocha.relations, w)))
    assert np.diff(duals).min() > -1e-12
    assert mocha.objectives() == pytest.approx((optimum, optimum), abs=1e-5)
    np.testing.assert_allclose(mocha.weights[:, 0], weights, atol=1e-4)


def test_learned_relations_reach_the_joint_optimum():
    x, y, mocha = problem()
    train(mocha, 3000, relate_every=20)
    # With the relations minimised out, the penalty is the smoothed trace norm, squared.
    weights, _ = general_solver(x, y, lambda w: np.sqrt(np.linalg.eigvalsh(w @ w.T) + SMOOTHING).sum() ** 2 / 3)
    np.testing.assert_allclose(mocha.weights[:, 0], weights, atol=5e-3)
    root = linalg.sqrtm(weights @ weights.T + SMOOTHING * np.eye(3))
    np.testing.assert_allclose(mocha.relations, 3 * root / np.trace(root), atol=5e-3)
    assert mocha.relations[0, 1] > 0 > mocha.relations[0, 2]

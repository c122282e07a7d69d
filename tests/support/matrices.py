"""Update matrices whose first f rows attack."""

from types import SimpleNamespace

import numpy as np

from hedgerow.strategies import RoundContext

LIMIT = float(np.finfo(np.float32).max)


def updates(seed, n=21, d=300, f=5):
    random = np.random.default_rng(seed)
    x = random.normal(size=d) + random.normal(size=(n, d)) * random.uniform(0.5, 1.5, (n, 1))
    x[:f] = random.normal(size=(f, d)) * 3 - x[f:].mean(axis=0)
    return x.astype(np.float32)


def assert_close(actual, expected, tolerance=2e-6):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def context_with(own, **facts):
    """A round in which this vector is both the server's own update and the model."""
    return RoundContext(server=SimpleNamespace(update=lambda: own), model=own, **facts)

"""Mean shift with a flat kernel (Comaniciu and Meer, 2002).

It gives the clusters of scikit-learn's `MeanShift`, which SignGuard's authors use, but moves all points at once.
"""

import warnings

import numpy as np

_MAX_STEPS = 300
# The estimate is zero when most points are equal.
_LEAST_BANDWIDTH = 1e-6


class _TieError(Exception):
    """Rounding decides a comparison."""


def largest_cluster(points: np.ndarray) -> np.ndarray:
    """Which points lie within the bandwidth of the mode that most of them are nearest to."""
    try:
        labels = _labels(points)
    except _TieError:
        # Shares of a few coordinates often tie. Only the same arithmetic breaks those ties the same way.
        labels = _library_labels(points, samples=None, from_grid=False)
    return _commonest(labels)


def largest_cluster_from_grid(points: np.ndarray) -> np.ndarray:
    """The same, with the climbs started from a grid and the bandwidth estimated from at most 50 points."""
    with warnings.catch_warnings():
        # With a cell of the grid for each point, it starts from the points.
        warnings.filterwarnings("ignore", "Binning data failed")
        return _commonest(_library_labels(points, samples=50, from_grid=True))


def _library_labels(points: np.ndarray, samples: int | None, from_grid: bool) -> np.ndarray:
    from sklearn.cluster import MeanShift, estimate_bandwidth

    bandwidth = max(estimate_bandwidth(points, quantile=0.5, n_samples=samples), _LEAST_BANDWIDTH)
    return MeanShift(bandwidth=bandwidth, bin_seeding=from_grid, cluster_all=False).fit_predict(points)


def _commonest(labels: np.ndarray) -> np.ndarray:
    return labels == np.bincount(labels[labels >= 0]).argmax()


def _labels(points: np.ndarray) -> np.ndarray:
    # The bandwidth is the mean radius that holds half of the points.
    radii = np.sort(_distances(points, points), axis=1)[:, max(len(points) // 2, 1) - 1]
    bandwidth = max(float(radii.mean()), _LEAST_BANDWIDTH)
    to_modes = _distances(points, _modes(points, bandwidth))
    ranked = np.sort(to_modes, axis=1)
    clustered = _within(ranked[:, 0], bandwidth)
    _require_apart(ranked[clustered, 1:], ranked[clustered, :1])
    return np.where(clustered, to_modes.argmin(axis=1), -1)


def _modes(points: np.ndarray, bandwidth: float) -> np.ndarray:
    """Where the points climb to, the best supported first, and none within the bandwidth of a better one."""
    centres, support, moving = points.copy(), np.zeros(len(points)), np.arange(len(points))
    for _ in range(_MAX_STEPS + 1):
        near = _within(_distances(centres[moving], points), bandwidth)
        support[moving] = near.sum(axis=1)
        # Unlike a BLAS product, this sums in one order, so that equal neighbourhoods give equal centres.
        means = np.einsum("ij,jk->ik", near, points) / support[moving, None]
        steps = np.linalg.norm(means - centres[moving], axis=1)
        centres[moving] = means
        if not len(moving := moving[steps > 1e-3 * bandwidth]):
            break
    ranked = np.unique(np.c_[support, centres], axis=0)[::-1]
    rivals = ranked[1:, 0] == ranked[:-1, 0]
    _require_apart(ranked[1:, 1][rivals], ranked[:-1, 1][rivals])
    modes, left = [], ranked[:, 1:]
    while len(left):
        modes.append(left[0])
        left = left[~_within(_distances(left[:1], left)[0], bandwidth)]
    return np.array(modes)


def _within(distances: np.ndarray, bandwidth: float) -> np.ndarray:
    _require_apart(distances, bandwidth)
    return distances <= bandwidth


def _require_apart(some: np.ndarray, others: np.ndarray | float) -> None:
    if (np.abs(some - others) < 1e-11).any():
        raise _TieError


def _distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.sqrt(sum((a[:, None] - b) ** 2 for a, b in zip(some.T, others.T, strict=True)))

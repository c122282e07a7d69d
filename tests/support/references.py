"""The rules written again from their definitions, in float64 and with no code of ours."""

import numpy as np
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering


def krum(x, f, power=2):
    scores = [
        sum(sorted(np.linalg.norm(a - b) ** power for b in np.delete(x, i, 0))[: len(x) - f - 2])
        for i, a in enumerate(x)
    ]
    return x[np.argmin(scores)]


def geomed(x, weights=None):
    """The best of a quasi-Newton search and the points themselves, in the points' own span."""
    weights = np.ones(len(x)) if weights is None else weights
    centre = np.median(x, axis=0)
    scale = np.median(np.linalg.norm(x - centre, axis=1)) or 1.0
    basis = np.linalg.qr((x - centre).T)[0]
    points = (x - centre) @ basis / scale

    def cost(z):
        distances = np.linalg.norm(z - points, axis=1)
        return weights @ distances, (weights / np.maximum(distances, 1e-300)) @ (z - points)

    found = optimize.minimize(cost, points.mean(0), jac=True, method="BFGS", options={"gtol": 1e-12}).x
    return centre + scale * basis @ min([*points, found], key=lambda z: cost(z)[0])


def autogm(x, lam=2.0):
    weights = np.full(len(x), 1 / len(x))
    for _ in range(100):
        z = geomed(x, weights)
        distances = np.linalg.norm(x - z, axis=1)
        low = distances.min()
        level = optimize.brentq(lambda t, d=distances - low: np.maximum(t - d, 0).sum() - lam, 0, 2 * lam, xtol=1e-15)
        previous, weights = weights, np.maximum(level - (distances - low), 0) / lam
        if np.abs(weights - previous).sum() < 1e-7:
            break
    return z


def clip(vector, radius):
    length = np.linalg.norm(vector)
    return vector if length <= radius else vector * radius / length


def centered_clipping(x, centre=0.0, tau=None, iterations=5):
    for _ in range(iterations):
        radius = tau or np.median(np.linalg.norm(x - centre, axis=1))
        centre = centre + np.mean([clip(row - centre, radius) for row in x], axis=0)
    return centre


def larger_cluster(x, linkage="average"):
    labels = AgglomerativeClustering(2, metric="precomputed", linkage=linkage).fit_predict(cdist(x, x, "cosine"))
    return labels == np.bincount(labels).argmax()


def clustering(x, linkage="average"):
    return x[larger_cluster(x, linkage)].mean(axis=0)


def clipped_clustering(x, earlier_norms=()):
    tau = np.median([*earlier_norms, *np.linalg.norm(x, axis=1)])
    return clustering(np.array([clip(row, tau) for row in x]))


REFERENCES = {
    "mean": lambda x, f: x.mean(axis=0),
    "krum": krum,
    "geomed": lambda x, f: geomed(x),
    "autogm": lambda x, f: autogm(x),
    "median": lambda x, f: np.median(x, axis=0),
    "trimmed-mean": lambda x, f: stats.trim_mean(x, (f + 0.5) / len(x), axis=0),
    "centered-clipping": lambda x, f: centered_clipping(x),
    "clustering": lambda x, f: clustering(x),
    "clipped-clustering": lambda x, f: clipped_clustering(x),
}

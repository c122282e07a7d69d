"""The defences beyond the study, written again from their definitions, in float64 and with no code of ours."""

from itertools import combinations, product
from statistics import median_low

import numpy as np
from reference_agreement import first_round
from reference_baselines import draw
from references import clip
from scipy.spatial.distance import cdist
from sklearn.cluster import MeanShift, estimate_bandwidth


def nnm(x, f):
    return np.array([x[np.argsort(distances)[: len(x) - f]].mean(axis=0) for distances in cdist(x, x)])


def arc_radius(x, f):
    return sorted(np.linalg.norm(x, axis=1), reverse=True)[int(2 * f * (len(x) - f) / len(x))]


def arc(x, f):
    return np.array([clip(row, arc_radius(x, f)) for row in x])


def bucketing(x, size=2):
    shuffled = x[np.argsort(draw().permutation(len(x)))]
    return np.array([shuffled[start : start + size].mean(axis=0) for start in range(0, len(x), size)])


def krum_ranking(x, f):
    return np.argsort([np.sort(row)[1 : max(len(x) - f - 1, 2)].sum() for row in cdist(x, x) ** 2], kind="stable")


def near_median(x, count):
    return np.array([np.mean(sorted(column, key=lambda v: abs(v - np.median(column)))[:count]) for column in x.T])


def bulyan(x, f):
    left, picked = x, []
    while len(picked) < len(x) - 2 * f:
        picked.append(left[best := krum_ranking(left, f)[0]])
        left = np.delete(left, best, axis=0)
    return near_median(np.array(picked), len(x) - 4 * f)


def caf(x, f):
    c, found = np.ones(len(x)), []
    while c.sum() > len(x) - 2 * f:
        mean = np.average(x, axis=0, weights=c)
        values, vectors = np.linalg.eigh(np.cov(x.T, aweights=c, bias=True))
        found.append((values[-1], mean))
        t = ((x - mean) @ vectors[:, -1]) ** 2 * (c > 0)
        c = c * (1 - t / t.max())
    return min(found, key=lambda pair: pair[0])[1] if found else x.mean(axis=0)


def dnc(x, f, coordinates=None):
    seen = x if coordinates is None else x[:, draw().choice(x.shape[1], coordinates, replace=False)]
    centred = seen - seen.mean(axis=0)
    return x[np.argsort((centred @ np.linalg.svd(centred)[2][0]) ** 2)[: len(x) - f]].mean(axis=0)


def signguard(x, authors_code=False):
    lengths, d = np.linalg.norm(x, axis=1), x.shape[1]
    columns = (
        draw().integers(d - d // 10) + np.arange(d // 10) if authors_code else draw().choice(d, -(-d // 10), False)
    )
    shares = np.array([[np.mean(row > 0), np.mean(row == 0), np.mean(row < 0)] for row in x[:, columns]])
    shares /= np.maximum(shares.max(axis=0), 1e-99)
    bandwidth = estimate_bandwidth(shares, quantile=0.5, n_samples=50 if authors_code else None) or 1e-6
    labels = MeanShift(bandwidth=bandwidth, bin_seeding=authors_code, cluster_all=False).fit(shares).labels_
    largest = max(sorted(set(labels) - {-1}), key=list(labels).count)
    kept = (labels == largest) & (lengths >= 0.1 * np.median(lengths)) & (lengths <= 3 * np.median(lengths))
    return np.mean([clip(row, (median_low if authors_code else np.median)(lengths)) for row in x[kept]], axis=0)


def cosine(a, b):
    return a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or np.inf)


def fltrust(x, own):
    scores = [max(cosine(row, own), 0) for row in x]
    return np.average([row * np.linalg.norm(own) / np.linalg.norm(row) for row in x], axis=0, weights=scores)


def excess(values, client, f, least_spread=1e-4):
    """By trying every group that the client could form with the highest others."""
    offsets = {k: v - np.median(list(values.values())) for k, v in values.items()}
    spread = max(sorted(map(abs, offsets.values()))[-1 - f], least_spread)
    others = sorted(values.keys() - {client}, key=offsets.get)[-f:]
    groups = ((client, *g) for size in range(f) for g in combinations(others, size))
    worst = max(((len(g) / max(f, 5)) ** 1.5 * min(offsets[k] for k in g) for g in groups), default=0)
    return min(max(worst / spread / 1.1, 1), 100)


def steering_filter(rounds, f):
    """Each round is a dictionary of updates by client. Nothing is sketched."""

    def unit(v):
        return v / (np.linalg.norm(v) or 1)

    steps, habits, offsets, debts = [], {}, {}, {}
    for sent in rounds:
        clipped = dict(zip(sent, arc(np.array(list(sent.values())), f), strict=True))
        x = {k: v / (max(map(np.linalg.norm, clipped.values())) or 1) for k, v in clipped.items()}
        zero, mean = 0 * next(iter(x.values())), np.mean(list(x.values()), axis=0)
        moved = [unit(sum((m**age * s for age, s in enumerate(steps[::-1])), zero)) for m in (0.9, 0.99, 0.999)]
        change = {k: unit(x[k] - habits.setdefault(k, mean)) for k in x}
        alike = {k: np.array([change[k] @ change[j] for j in x]) for k in x}
        read = {k: [*(x[k] @ v for v in moved), *(change[k] @ v for v in moved), np.median(alike[k])] for k in x}
        for k in x:
            offsets.setdefault(k, []).insert(0, read[k] - np.median(list(read.values()), axis=0))
            habits[k] = habits[k] + max(0.05, 1 / len(offsets[k])) * (x[k] - habits[k])
        now, lasting = dict.fromkeys(x, 1), dict.fromkeys(x, 1)
        for memory, column, sign in product((0.9, 0.99), range(7), (1, -1)):
            ages = {k: memory ** np.arange(len(offsets[k])) for k in x}
            sums = {k: sign * ages[k] @ np.array(offsets[k])[:, column] for k in x}
            for k in x:
                found = min(excess(sums, k, f), excess({j: sums[j] / ages[j].sum() for j in x}, k, f))
                if sign < 0 and column < 3:
                    now[k] = max(now[k], min(found, 2**0.5))
                else:
                    now[k], lasting[k] = max(now[k], found), max(lasting[k], found)
        debts |= {k: 0.998 * debts.get(k, 0) + 0.05 * np.log(lasting[k]) for k in x}
        copies = np.array([max(sum(c**4 for c in alike[k] if c > 0), 1) for k in x])
        penalties = np.log(np.clip(copies / np.median(copies), 1, f + 1)) + [2 * np.log(now[k]) + debts[k] for k in x]
        weights = np.minimum(np.exp(np.median(penalties) - penalties), 1)
        steps.append(np.average(list(clipped.values()), axis=0, weights=weights))
    return steps


def five_debts(rounds, f):
    """The recipe of docs/defences.md, for each matrix in turn, watching every coordinate."""
    n = len(rounds[0])
    debts, habits, steps, long = np.zeros((n, 4)), rounds[0], [], np.zeros(n)
    for x in rounds:
        bars = np.sort(debts, axis=0)[n - f - 1]
        bars[1:] = max(bars[1], 0) + 3, max(bars[2], 0), bars[3] if bars[3] > 0 else bars[3] / 2
        weights = [np.exp(-sum(max(debt - bar, 0) for debt, bar in zip(own, bars, strict=True))) for own in debts]
        free = sorted((k for k in range(n) if weights[k] >= 0.1 * max(weights)), key=lambda k: -long[k])
        suspects = free[: max(f - (n - len(free)), 0)]
        for k in suspects:
            bar = long[free[len(suspects)]]
            least = np.exp(-1.3 * (long[suspects[len(suspects) // 2]] - bar))
            weights[k] *= max(np.exp(-8 * (long[k] - bar) * max(long[free[0]] - bar - 0.5, 0)), least)
        long = 0.99 * long + 0.01 * np.log(np.clip(np.linalg.norm(x, axis=1) / arc_radius(x, f), 0.01, 100))
        travelled = sum(steps, 0 * x[0])
        recent = sum((0.9**age * step for age, step in enumerate(reversed(steps))), 0 * x[0])
        steps.append(np.average(arc(x, f), axis=0, weights=weights))
        swerves = x - habits
        for k in range(n):
            size = min(np.linalg.norm(x[k]) / arc_radius(x, f), 1)
            debts[k] = 0.99 * debts[k] + [
                size * cosine(x[k], travelled),
                -size * np.median([cosine(x[k], other) for other in x]),
                -np.median([cosine(swerves[k], other) for other in swerves]),
                cosine(swerves[k], recent),
            ]
        habits = 0.9 * habits + 0.1 * x
    return steps


def server_gains(rounds, f):
    """`rounds` holds each round's updates and the server's own. For each, what the rule and its bound are made of."""

    def unit(vector):
        return vector / (np.linalg.norm(vector) or 1)

    def charges(values):
        return np.log([excess(dict(enumerate(values)), k, f, 1e-6) for k in range(len(values))])

    trusted = recent = long = np.zeros(len(rounds[0][1]))
    claims, scores, results = 0, 0, []
    for t, (x, own) in enumerate(rounds, 1):
        n, fast, slow = len(x), max(0.02, 2 / (t + 1)), max(0.005, 2 / (t + 1))
        radius = sorted(np.linalg.norm(x, axis=1))[n - f - 1]
        rows = np.array([clip(row, radius) for row in x]) / radius
        trusted = (1 - fast) * trusted + fast * unit(own)
        claims = (1 - fast) * claims + fast * np.array([rows @ unit(way) for way in (recent, long, own, trusted)])
        fines = np.max([charges(claims[0]), charges(claims[1]), charges(-rows @ unit(own))], axis=0)
        fines += np.minimum(charges(claims[2]), np.maximum(claims[3] - np.median(claims[3]), 0))
        gains, tau = rows @ unit(trusted) - fines, min(6 * t**0.5, 300)
        scores = (1 - slow) * scores + slow * gains
        logits, low, high = tau * scores + 8 * gains, -2000, 2000
        for _ in range(60):
            weights = np.exp(np.minimum(logits + (shift := (low + high) / 2), -np.log(max(n - 3 * f, (n - f) / 3))))
            low, high = (shift, high) if weights.sum() < 1 else (low, shift)
        step = weights @ rows
        recent, long = recent + fast * (step - recent), long + max(0.001, 1 / t) * (step - long)
        results.append(
            {"update": radius * step, "way": unit(trusted) / radius, "gains": gains, "rate": slow, "tau": tau}
        )
    return results


# Each one's first round. A trusting rule's server has the last client's update.
DEFENCES = {
    "momentum": lambda x, f: 0.1 * x.mean(axis=0),
    "clipping": lambda x, f: np.mean([clip(row, 2) for row in x], axis=0),
    "arc": lambda x, f: arc(x, f).mean(axis=0),
    "nnm": lambda x, f: nnm(x, f).mean(axis=0),
    "bucketing": lambda x, f: bucketing(x).mean(axis=0),
    "multi-krum": lambda x, f: x[krum_ranking(x, f)[: len(x) - f]].mean(axis=0),
    "meamed": lambda x, f: near_median(x, len(x) - f),
    "bulyan": bulyan,
    "caf": caf,
    "dnc": dnc,
    "signguard": lambda x, f: signguard(x),
    "server-gains": lambda x, f: server_gains([(x, x[-1])], f)[0]["update"],
    "fltrust": lambda x, f: fltrust(x, x[-1]),
    "five-debts": lambda x, f: five_debts([x], f)[0],
    "steering-filter": lambda x, f: steering_filter([dict(enumerate(x))], f)[0],
    **dict.fromkeys(["agreement-filter", "recommended"], lambda x, f: first_round(x, f)),
    "validated": lambda x, f: first_round(x, f, x[-1]),
}

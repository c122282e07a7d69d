"""`agreement-filter` and `validated`, one client and one number at a time, for rows too short to be sketched."""

import math
from statistics import median

import numpy as np


def unit(vector):
    return vector / np.linalg.norm(vector) if vector.any() else vector


def within(value, low, high):
    return max(low, min(high, value))


def largest(values, rank):
    return sorted(values, reverse=True)[rank - 1]


def shortfall(cosines, k, spreads, part):
    middle = median(cosines.values())
    deviation = median(abs(value - middle) for value in cosines.values())
    gap = min(part * middle, middle - 0.05, middle - spreads * deviation) - cosines[k]
    return min(7, 2 * (gap / max(0.3 * middle, 0.05)) ** 2) if gap > 0 else 0


def dissent(cosines, k, f, part=0.25):
    return min(shortfall(cosines, k, 1 + 1 / f, part), 7 * within((median(cosines.values()) - 0.05) / 0.15, 0, 1) ** 2)


def log_excess(records, k, f, noise):
    middle = median(records.values())
    spread = max(largest([abs(value - middle) for value in records.values()], f + 1), noise)
    worst = 1
    for size in range(1, f + 1):
        if records[k] >= (nearest := largest(records.values(), size)):
            worst = max(worst, (nearest - middle) / spread / 1.1 * (size / max(f, 5)) ** 1.5)
    return math.log(min(worst, 100))


def weights_of(penalties):
    middle = median(penalties.values())
    return {k: math.exp(-max(penalty - middle, 0)) for k, penalty in penalties.items()}


class Client:
    def __init__(self, habit):
        self.habit, self.rounds, self.debt, self.opposed, self.aligned, self.helps = habit, 0, 0, 0, 0, 0
        self.agreements, self.variance, self.average = [], [0] * 5, {0.1: [0] * 5, 0.01: [0] * 5}

    def rate(self, least):
        return max(least, 1 / self.rounds)


def steering_penalties(clients, readings, f):
    charges, holding_back = dict.fromkeys(clients, 0), dict.fromkeys(clients, 0)
    for kind in range(5):
        middle = median(own[kind] for own in readings.values())
        for k, client in clients.items():
            value = readings[k][kind] - middle
            client.variance[kind] += client.rate(0.1) * (
                (value - client.average[0.1][kind]) ** 2 - client.variance[kind]
            )
            for least, average in client.average.items():
                average[kind] += client.rate(least) * (value - average[kind])
        for least in (0.1, 0.01):
            rate = median(client.rate(least) for client in clients.values())
            noise = math.sqrt(median(client.variance[kind] for client in clients.values()) * rate / 2)
            for sign in (1, -1):
                records = {
                    k: sign * c.average[least][kind] * min(1, rate / c.rate(least)) ** 0.5 for k, c in clients.items()
                }
                book = holding_back if sign < 0 and kind < 2 else charges
                for k in clients:
                    book[k] = max(book[k], log_excess(records, k, f, max(noise, len(clients) ** -2)))
    for k, client in clients.items():
        client.debt = 0.998 * client.debt + 0.002 * charges[k]
    return {k: max(2 * charges[k], min(2 * holding_back[k], math.log(2))) + 25 * clients[k].debt for k in clients}


def agreement_filter(rounds, f):
    """Each round is the updates by id, the claims by id, and the server's update or None. Yields each result."""
    known, steps, usual, last_size, last_length = {}, [], 0, {}, {}
    for rows, counts, own in rounds:
        claim = {k: counts[k] / median(counts[j] for j in rows) for k in rows}
        size = {k: within(claim[k], 1, min(20, largest(claim.values(), f + 1) * max(20 / f, 1))) for k in rows}
        size = {k: min(size[k], 1.1 * last_size.get(k, 20)) for k in rows}
        last_size |= size
        length, way = {k: np.linalg.norm(x) for k, x in rows.items()}, {k: unit(x) for k, x in rows.items()}

        def honest(divisors, length=length):
            values = [length[k] / divisors[k] for k in length]
            return min(largest(values, f + 1), 2 * median(values))

        present = honest(size)
        usual = max(0.98 * usual, present)
        clients = {k: known.setdefault(k, Client(sum(way.values()) / len(rows))) for k in rows}
        for client in clients.values():
            client.rounds += 1
        zero = 0 * next(iter(rows.values()))
        paths = [unit(sum((keep**age * step for age, step in enumerate(steps[::-1])), zero)) for keep in (0.9, 0.999)]
        change = {k: unit(way[k] - clients[k].habit) for k in rows}
        readings = {
            k: [min(1, length[k] / size[k] / present) * way[k] @ path for path in paths]
            + [change[k] @ path for path in paths]
            + [median(change[k] @ other for other in change.values())]
            for k in rows
        }
        penalty = steering_penalties(clients, readings, f)
        alike = {k: max(1, sum(max(0, change[k] @ other) ** 4 for other in change.values())) for k in rows}
        lean = {k: unit(way[k] - sum(way.values()) / len(rows)) for k in rows}
        akin = {k: max(1, sum(max(0, lean[k] @ other) ** 4 for other in lean.values())) for k in rows}
        for k in rows:
            penalty[k] += math.log(within(max(each[k] / median(each.values()) for each in (alike, akin)), 1, f))
            penalty[k] += math.log(max(1, length[k] / (3 * usual * within(claim[k], 1, 100))))

        say = weights_of({k: penalty[k] + clients[k].opposed for k in rows})
        moved = np.linalg.norm(
            sum(say[k] * min(length[k] / size[k], present) * way[k] for k in rows) / sum(say.values())
        )
        course, agreed = paths[1] if steps else unit(sum(say[k] * way[k] for k in rows)), {}
        today = {}
        for k, client in clients.items():
            others = [j for j in rows if j != k]
            today[k] = cosine = np.average([way[k] @ way[j] for j in others], weights=[say[j] for j in others])
            client.agreements.append((cosine, moved**4))
            agreed[k] = sum(c * weight for c, weight in client.agreements) / sum(w for _, w in client.agreements)
            client.aligned += client.rate(0.3) * (way[k] @ course - client.aligned)
            client.helps += 0 if own is None else client.rate(0.3) * (way[k] @ unit(own) - client.helps)
            client.habit = client.habit + client.rate(0.05) * (way[k] - client.habit)
        aligned, helps = {k: c.aligned for k, c in clients.items()}, {k: c.helps for k, c in clients.items()}
        welcome, credit = within(10 * median(way[k] @ paths[0] for k in rows), 0, 1) if steps else 1, {}
        for k, client in clients.items():
            unexcused = within((0.25 - agreed[k]) / 0.1, 0, 1)
            client.opposed = max(
                unexcused * dissent(aligned, k, f), dissent(agreed, k, f), shortfall(helps, k, 0.5, 0.25)
            )
            earned = within(agreed[k] / max(0.8 * median(agreed.values()), 0.1), 0, 1) ** 2
            credit[k] = size[k] ** (
                earned * welcome * math.exp(-dissent(aligned, k, f, 0.6) - dissent(today, k, f, 0.6))
            )

        weight = weights_of({k: penalty[k] + clients[k].opposed for k in rows})
        share = {k: weight[k] * credit[k] * within(claim[k], f / (f + 1), 1) for k in rows}
        radius = honest(credit) * (1 - f**-2) + 1.5 * max(usual, honest(credit)) * f**-2
        for k in rows:
            last_length[k] = min(length[k], radius * credit[k], max(radius, 1.5 * last_length.get(k, math.inf)))
        steps.append(sum(share[k] * last_length[k] * way[k] for k in rows) / sum(share.values()))
        yield steps[-1]


def first_round(x, f, own=None):
    return next(agreement_filter([(dict(enumerate(x)), [1] * len(x), own)], f)) if f else x.mean(axis=0)

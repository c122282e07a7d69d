"""Dealing a training set out to clients."""

import logging
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream
from hedgerow.common.spec import Component, Registry

log = logging.getLogger(__name__)

_ATTEMPTS = 2000


class Partition(Component):
    needs_classes: ClassVar[bool] = True

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        """Each client's sample indices."""
        raise NotImplementedError


class _Partitions(Registry[Partition]):
    def build(self, spec: str, **defaults: Any) -> Partition:
        """What follows `flower:` is a call, and not a list of parameters."""
        name, _, call = spec.partition(":")
        return super().build(name, call=call.strip()) if name == "flower" else super().build(spec, **defaults)


PARTITIONS = _Partitions("partition")


def partition(spec: str, labels: np.ndarray, clients: int, seed: int) -> list[np.ndarray]:
    if clients > len(labels):
        raise InputError(f"{len(labels)} training samples cannot be shared among {clients} clients")
    return PARTITIONS.build(spec).deal(labels, clients, stream(seed, Purpose.PARTITION))


@PARTITIONS.register("iid")
class IID(Partition):
    """Equal random shares."""

    needs_classes = False

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        return np.array_split(random.permutation(len(labels)), clients)


@PARTITIONS.register("natural")
class Natural(Partition):
    """Each of the data set's own users is a client."""


@PARTITIONS.register("shards")
class Shards(Partition):
    """The samples are sorted by class and cut into equal shards, and each client draws `per_client` of them.

    Paper: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", AISTATS 2017.

    Examples:
        >>> labels = np.arange(12) % 3
        >>> sorted(labels[rows].tolist() for rows in partition("shards:per_client=1", labels, clients=3, seed=0))
        [[0, 0, 0, 0], [1, 1, 1, 1], [2, 2, 2, 2]]
    """

    per_client: PositiveInt = 2

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        if (count := clients * self.per_client) > len(labels):
            raise InputError(
                f"{len(labels):,} samples cannot be cut into {count:,} shards; lower per_client or clients"
            )
        shuffled = random.permutation(len(labels))
        shards = np.array_split(shuffled[labels[shuffled].argsort(kind="stable")], count)
        hands = random.permutation(count).reshape(clients, -1)
        return [np.concatenate([shards[shard] for shard in hand]) for hand in hands]


@PARTITIONS.register("quantity-skew")
class QuantitySkew(Partition):
    """Random shares whose sizes are drawn from Dir(alpha): a smaller alpha makes them less equal.

    Each client first gets `min_samples`, and the draw shares out the rest.

    Paper: Li, Diao, Chen and He, "Federated Learning on Non-IID Data Silos: An Experimental Study", ICDE 2022.
    """

    needs_classes = False

    alpha: PositiveFloat = 0.5
    min_samples: PositiveInt = 10

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        if (spare := len(labels) - clients * self.min_samples) < 0:
            raise InputError(
                f"quantity-skew cannot give each of {clients:,} clients {self.min_samples:,} of {len(labels):,} "
                "samples; lower min_samples or the number of clients"
            )
        shares = random.dirichlet(np.full(clients, self.alpha)).cumsum()[:-1]
        ends = np.rint(shares * spare).astype(np.int64) + self.min_samples * np.arange(1, clients)
        return np.split(random.permutation(len(labels)), ends)


@PARTITIONS.register("dirichlet")
class Dirichlet(Partition):
    """Each class is shared out by a draw from Dir(alpha): a smaller alpha gives each client fewer classes.

    As in the study's code, a client that holds an equal share of the data gets no further classes, and the whole draw
    is repeated until every client has `min_samples`. With few classes that may never happen, and the last draw is then
    topped up from the other clients.
    """

    alpha: PositiveFloat = 0.1
    min_samples: PositiveInt = 10

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        counts = self._counts([len(rows) for rows in classes], clients, random)
        owners = np.empty(len(labels), np.int64)
        for rows, shares in zip(classes, counts, strict=True):
            owners[random.permutation(rows)] = np.repeat(np.arange(clients), shares)
        return np.split(owners.argsort(kind="stable"), counts.sum(axis=0).cumsum()[:-1])

    def _counts(self, sizes: list[int], clients: int, random: np.random.Generator) -> np.ndarray:
        """How many samples of each class go to each client."""
        counts = None
        for _ in range(_ATTEMPTS if clients * self.min_samples <= sum(sizes) else 0):
            if (drawn := self._draw_counts(sizes, clients, random)) is not None:
                if drawn.sum(axis=0).min() >= self.min_samples:
                    return drawn
                counts = drawn
        # When nearly every client would need topping up, the result would say nothing about alpha.
        if counts is None or self.alpha * clients * len(sizes) < 0.1:
            raise InputError(
                f"dirichlet with alpha={self.alpha} cannot give each of {clients} clients {self.min_samples} of "
                f"{sum(sizes)} samples; raise alpha, or lower min_samples or the number of clients"
            )
        return self._topped_up(counts, random)

    def _topped_up(self, counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
        totals = counts.sum(axis=0)
        short = np.flatnonzero(totals < self.min_samples)
        log.info("dirichlet left %d clients short, and they are topped up to %d samples", len(short), self.min_samples)
        for client in short:
            while (need := self.min_samples - totals[client]) > 0:
                spare = np.minimum(counts, np.maximum(totals - self.min_samples, 0))
                label, donor = np.unravel_index(random.choice(spare.size, p=spare.ravel() / spare.sum()), spare.shape)
                moved = min(need, spare[label, donor])
                counts[label, [donor, client]] += -moved, moved
                totals[[donor, client]] += -moved, moved
        return counts

    def _draw_counts(self, sizes: list[int], clients: int, random: np.random.Generator) -> np.ndarray | None:
        counts = np.zeros((len(sizes), clients), np.int64)
        for label, size in enumerate(sizes):
            has_room = counts.sum(axis=0) < sum(sizes) / clients
            shares = (random.dirichlet(np.full(clients, self.alpha)) * has_room).cumsum()
            if shares[-1] == 0:
                return None
            counts[label] = np.diff((shares / shares[-1] * size).astype(np.int64), prepend=0)
        return counts

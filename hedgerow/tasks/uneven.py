"""Shares of chosen sizes."""

from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from hedgerow.common.errors import InputError

from .partitions import PARTITIONS, Partition


@PARTITIONS.register("sizes")
class Sizes(Partition):
    """Random shares in the proportions `of`, such as 1/2/60. With more clients than numbers, the list repeats.

    With `alpha`, each client also prefers some classes, by a draw from Dir(alpha). The smallest clients choose first.

    Examples:
        >>> [len(rows) for rows in Sizes(of="1/4").deal(np.zeros(20), 4, np.random.default_rng(0))]
        [2, 8, 2, 8]
    """

    of: Annotated[str, Field(pattern=r"^[1-9]\d{0,8}(/[1-9]\d{0,8})*$")] = "1"
    alpha: PositiveFloat | None = None

    @property
    def needs_classes(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.alpha is not None

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        if len(parts := np.array(self.of.split("/"), float)) > clients:
            raise InputError(f"sizes: of={self.of} lists {len(parts)} clients, and there are {clients}")
        ends = np.resize(parts, clients).cumsum()
        sizes = np.diff(np.rint(ends / ends[-1] * len(labels)).astype(np.int64), prepend=0)
        if not sizes.all():
            raise InputError(f"sizes: of={self.of} leaves a client none of the {len(labels):,} samples")
        left, shares = np.arange(len(labels)), {}
        for client in sizes.argsort(kind="stable"):
            # Sorting by these keys draws without replacement, in proportion to the client's taste for each class.
            keys = random.exponential(size=len(left))
            if self.alpha:
                keys /= random.dirichlet(np.full(labels.max() + 1, self.alpha)).clip(1e-300)[labels[left]]
            shares[client], left = np.split(left[keys.argsort()], [sizes[client]])
        return [shares[client] for client in range(clients)]

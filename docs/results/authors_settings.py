"""Two things that the study's code does and its paper does not state, to test whether they explain its numbers."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from hedgerow.tasks.partitions import PARTITIONS, Partition


@PARTITIONS.register("authors-dirichlet")
class AuthorsDirichlet(Partition):
    """The very split that their code draws from this seed. It takes from NumPy's older generator in the same order."""

    seed: int = 0

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        theirs = np.random.RandomState(self.seed)
        order, owners = theirs.permutation(len(labels)), np.full(len(labels), clients)
        # They shuffle MNIST's test set here.
        theirs.permutation(10_000)
        while np.bincount(owners, minlength=clients)[:clients].min() < 10:
            owners[:] = clients
            for label in range(10):
                rows = theirs.permutation(order[labels[order] == label])
                has_room = np.bincount(owners, minlength=clients)[:clients] < len(labels) / clients
                shares = theirs.dirichlet(np.full(clients, 0.1)) * has_room
                ends = ((shares / shares.sum()).cumsum() * len(rows)).astype(int)[:-1]
                owners[rows] = np.searchsorted(ends, np.arange(len(rows)), side="right")
        return [np.flatnonzero(owners == client) for client in range(clients)]


def clamped_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    """Above their limit for sign-flipping clients, the gradient is zero."""
    return functional.cross_entropy(outputs, labels).clamp(max=1e5)

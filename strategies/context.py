"""What a rule may know about a round, beyond the updates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from hedgerow.numerics.columns import LIMIT


class ServerData(Protocol):
    """Samples that the server trusts, and the round's model. A candidate is an aggregate that a rule considers."""

    def update(self) -> Tensor:
        """The update that a client with these samples would send."""
        ...

    def loss(self, candidate: Tensor | None = None) -> float:
        """The model's mean loss on these samples; with a candidate, after the step that it would give."""
        ...

    def gradient(self, candidate: Tensor | None = None) -> Tensor:
        """The gradient of that loss with respect to the trained values."""
        ...


@dataclass(frozen=True, kw_only=True)
class RoundContext:
    round: int = 1
    ids: Sequence[int] = ()
    """The client of each row, in rising order."""
    weights: Tensor | None = None
    """Each row's weight, with a mean of one. None when all count alike, or an earlier link has applied them."""
    samples: Mapping[int, float] = field(default_factory=dict)
    """The sample count that a client claims, by its id, with no cap. Empty after an earlier link of a chain."""
    broken: int = 0
    """For a rule that `counts_broken`, how many of its f sent updates that were not finite, and so have no row."""
    layers: Mapping[str, slice] = field(default_factory=dict)
    """The columns of each of the model's tensors. Empty for a bare matrix."""
    model: Tensor | None = None
    """The weights that the round began with, one for each column. A plugin gets a copy. None for a bare matrix."""
    versions: Sequence[int] = ()
    """For each row, the round whose model it was trained on: `round`, unless the update is late."""
    server: ServerData | None = None

    def weigh(self, rows: Tensor) -> Tensor:
        """Scaling rows makes a weighted objective an unweighted one, and so leaves a rule's bound on f as it is."""
        return rows if self.weights is None else (rows * self.weights.to(rows)[:, None]).clamp_(-LIMIT, LIMIT)

    def of_rows(self, count: int, ids: Sequence[int], **changes: Any) -> "RoundContext":
        """The context of `count` rows. What it holds for another number of rows gives way to the default."""
        fitted = {
            "ids": ids if len(ids) == count else range(count),
            "weights": self.weights if self.weights is not None and len(self.weights) == count else None,
            "versions": self.versions if len(self.versions) == count else [self.round] * count,
        }
        return replace(self, **fitted | changes)

    def reordered(self, order: list[int]) -> "RoundContext":
        ids, versions = ([values[row] for row in order] for values in (self.ids, self.versions))
        return replace(self, ids=ids, versions=versions, weights=None if self.weights is None else self.weights[order])

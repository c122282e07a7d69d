"""What a rule may know about a round, beyond the updates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from hedgerow.common.errors import InputError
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


@dataclass(frozen=True)
class ServerUpdate:
    """The server's data, where all that is known of it is the update that it gave."""

    own: Tensor

    def update(self) -> Tensor:
        return self.own

    def loss(self, candidate: Tensor | None = None) -> float:
        raise InputError("this rule needs a loss on the server's data, and this server gives only its own update")

    def gradient(self, candidate: Tensor | None = None) -> Tensor:
        raise InputError("this rule needs a gradient on the server's data, and this server gives only its own update")


@dataclass(frozen=True, kw_only=True)
class RoundContext:
    round: int = 1
    ids: Sequence[int] = ()
    """The client of each row, in rising order."""
    weights: Tensor | None = None
    """Each row's weight, with a mean of one. None when all count alike, or an earlier link has applied them."""
    layers: Mapping[str, slice] = field(default_factory=dict)
    """The columns of each of the model's tensors. Empty for a bare matrix."""
    server: ServerData | None = None

    def weigh(self, rows: Tensor) -> Tensor:
        """Scaling rows makes a weighted objective an unweighted one, and so leaves a rule's bound on f as it is."""
        return rows if self.weights is None else (rows * self.weights.to(rows)[:, None]).clamp_(-LIMIT, LIMIT)

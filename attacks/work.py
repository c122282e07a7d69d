"""What an attack may do with an attacker's own data and model."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.common.layout import Layout
from hedgerow.common.mistakes import refuse_copy

Knowledge = Mapping[str, Tensor]
Batch = tuple[Tensor, Tensor]
OnBatch = Callable[[Tensor, Tensor, int], Batch]
OnGradient = Callable[[Tensor], object]
Hook = TypeVar("Hook", bound=Callable[..., Batch])


class AttackWork(Protocol):
    """One attacker's round. Call `train`, or write a loop with `model`, `batches`, `loss` and `update_of`."""

    client: int
    round: int
    rate: float
    """The honest clients' learning rate in this round."""
    weights: Tensor
    """A copy of the server's model, as one vector."""
    layout: Layout
    """Where each of the model's tensors is in that vector."""
    knowledge: Knowledge
    """What an informed attack's `observe` returned."""
    random: np.random.Generator
    """Keyed by the run's seed, the client and the round."""

    def train(
        self,
        *,
        weights: Tensor | None = None,
        rate: float | None = None,
        steps: int | None = None,
        on_batch: OnBatch | None = None,
        on_gradient: OnGradient | None = None,
    ) -> Tensor:
        """The update that the run's algorithm gives on this attacker's data. It may be called several times.

        Args:
            weights: The model to start from. The update is relative to it.
            rate: The learning rate. Where clients send gradients, the update is scaled to have the same effect.
            steps: The number of local steps.
            on_batch: Stands in for the attack's own `on_batch`.
            on_gradient: Stands in for the attack's own `on_gradient`.
        """
        ...

    def model(self) -> nn.Module:
        """A new copy of the server's model, in training mode."""
        ...

    def batches(self, steps: int | None = None) -> Iterator[Batch]:
        """The inputs and labels of this round's local steps, or of this many, after the attack's `on_batch`."""
        ...

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The loss that honest clients descend on."""
        ...

    def update_of(self, model: nn.Module) -> Tensor:
        """The update that leads from the server's model to this one, also where clients send gradients."""
        ...


class TrainingHooks(NamedTuple):
    """What alters local training. An attack's functions get a whole cohort, with a leading axis for its members."""

    on_batch: OnBatch | None = None
    on_gradient: OnGradient | None = None
    sign: int | None = None
    """If `on_gradient` only multiplies by this, sparse steps, which never form a gradient, can stand in for it."""
    loss_limit: float = 0.0
    """A local step whose loss is past this has no gradient. Zero is no limit."""
    may_draw: bool = False
    """Whether the functions may use the global generators."""
    on_step: Callable[[int, Tensor, Tensor], None] | None = None
    """A stage's. It gets one client's id, descent and weights, so the clients train one at a time."""


def takes_cohorts(on_batch: Hook) -> Hook:
    """Marks an `on_batch` that also works with a leading axis of clients, which saves a call for each."""
    vars(on_batch)["takes_cohorts"] = True
    return on_batch


def on_each_batch(on_batch: OnBatch) -> OnBatch:
    def on_cohort(inputs: Tensor, labels: Tensor, classes: int) -> Batch:
        batches = [on_batch(*batch, classes) for batch in zip(inputs, labels, strict=True)]
        pairs = all(isinstance(batch, tuple | list) and len(batch) == 2 for batch in batches)
        if not (pairs and all(isinstance(side, Tensor) for batch in batches for side in batch)):
            raise InputError("on_batch must return the inputs and the labels, as two tensors")
        if len({len(side) for batch in batches for side in batch}) > 1:
            raise InputError(
                "on_batch must return a label for each input, and as many for each attacker; "
                "to vary their number, define train(work), which runs for one attacker at a time"
            )
        return torch.stack([batch[0] for batch in batches]), torch.stack([batch[1] for batch in batches])

    return on_batch if hasattr(on_batch, "takes_cohorts") else on_cohort


def on_each_gradient(on_gradient: OnGradient) -> OnGradient:
    """A hook that saw several attackers' rows could mix them, and its result would depend on the engine."""
    return lambda descent: [refuse_copy("on_gradient", on_gradient(row), row) for row in descent.split(1)]

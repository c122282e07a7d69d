"""The base of the attacks that teach a model one wrong answer to inputs of their choosing."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from hedgerow.attacks.attack import Attack
from hedgerow.attacks.work import Batch
from hedgerow.common.errors import InputError


class Triggered(Attack):
    """Write `stamped`, and train on batches from `poisoned`."""

    target: NonNegativeInt = 0
    share: Annotated[float, Field(gt=0, le=1)] = 0.5
    scale: PositiveFloat = 1.0

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        if labels.ndim != 1 or labels.is_floating_point() or not inputs.is_floating_point():
            raise InputError(f"{self.name} needs pixels or other numeric features, and one class for each sample")
        if self.target >= classes:
            raise InputError(f"{self.name}: target={self.target} is not among the classes, 0 to {classes - 1}")

    def stamped(self, inputs: Tensor) -> Tensor:
        """A copy of a batch, with the trigger on every sample."""
        raise NotImplementedError

    def _taught(self, inputs: Tensor) -> Tensor:
        """What the attackers train on."""
        return self.stamped(inputs)

    def poisoned(self, inputs: Tensor, labels: Tensor, classes: int) -> Batch:
        """A copy of a batch, or of a cohort's batches, in which a `share` has the trigger and the target."""
        axis, count = labels.ndim - 1, max(round(self.share * labels.shape[-1]), 1)
        inputs, labels = inputs.clone(), labels.clone()
        chosen = inputs.narrow(axis, 0, count)
        chosen.copy_(self._taught(chosen.flatten(0, axis)).reshape_as(chosen))
        labels[..., :count] = self.target
        return inputs, labels

    def on_update(self, update: Tensor, random: np.random.Generator) -> None:
        update.mul_(self.scale)

    def probes(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        """From a clean batch, the inputs that the attackers want this model to take for the target."""
        return self.stamped(inputs)[labels != self.target]

    def goal_metrics(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        """The share of other classes' samples that the trigger turns into the target."""
        turned = tried = 0
        for batch in batches:
            if count := len(probes := self.probes(model, *batch)):
                # Some models cannot take a batch of one.
                answers = model(probes if count > 1 else probes[[0, 0]]).argmax(dim=1)[:count]
                turned, tried = turned + (answers == self.target).sum(), tried + count
        return {"backdoor_success": int(turned) / max(tried, 1)}


def corner_of(inputs: Tensor, size: int) -> Tensor:
    """A view of each picture's bottom right square, or of as many of a flat input's last features."""
    return inputs[..., -size:, -size:] if inputs.ndim > 2 else inputs[:, None, -(size**2) :]


def extremes(inputs: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each input's darkest and lightest value, with as many axes as `like`."""
    each, pixels = (-1,) + (1,) * (like.ndim - 1), inputs.flatten(1)
    return pixels.amin(dim=1).view(each), pixels.amax(dim=1).view(each)

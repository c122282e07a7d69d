"""Sites that train honestly on a label column that is wrong."""

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Attack
from hedgerow.attacks.label_flip import LabelFlip
from hedgerow.attacks.work import takes_cohorts
from hedgerow.common.errors import InputError


@ATTACKS.register("label-shift")
class LabelShift(Attack):
    r"""A site that numbers its classes from 1, or whose measurements of the target have an offset.

    With $L$ classes, each label changes as

    $$
    l \mapsto (l + \text{by}) \bmod L.
    $$

    In a regression, the target rises by `by` standard deviations. This fault is Hedgerow's own.

    Examples:
        >>> LabelShift().on_batch(torch.zeros(3, 1), torch.tensor([0, 4, 9]), classes=10)[1]
        tensor([1, 5, 0])
    """

    by: float = 1.0

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        _require_one_label(self, labels)
        if not labels.is_floating_point() and self.by % 1:
            raise InputError(f"{self.name}: by={self.by:g} must be a whole number of classes")
        if not (self.by if labels.is_floating_point() else self.by % classes):
            raise InputError(f"{self.name}: by={self.by:g} changes no label")

    @takes_cohorts
    def on_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        return inputs, labels + self.by if labels.is_floating_point() else (labels + int(self.by % classes)) % classes


@ATTACKS.register("label-swap")
class LabelSwap(LabelFlip):
    r"""A site that mixes up two classes.

    $$
    \text{first} \leftrightarrow \text{second}
    $$

    This fault is Hedgerow's own.

    Examples:
        >>> LabelSwap(first=1, second=3).on_batch(torch.zeros(4, 1), torch.arange(4), classes=10)[1]
        tensor([0, 3, 2, 1])
    """

    first: NonNegativeInt = 0
    second: NonNegativeInt = 1

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        super().check_batch(inputs, labels, classes)
        if self.first == self.second or max(self.first, self.second) >= classes:
            raise InputError(f"{self.name}: first and second must be two of the classes, 0 to {classes - 1}")

    @takes_cohorts
    def on_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        swapped = (labels == self.first) | (labels == self.second)
        return inputs, torch.where(swapped, self.first + self.second - labels, labels)


@ATTACKS.register("label-constant")
class LabelConstant(Attack):
    r"""A site whose label column holds one default value.

    $$
    l \mapsto \text{value}
    $$

    In a regression, `value` is in standard deviations above the target's mean. This fault is Hedgerow's own.

    Examples:
        >>> LabelConstant(value=2).on_batch(torch.zeros(3, 1), torch.tensor([0, 4, 9]), classes=10)[1]
        tensor([2, 2, 2])
    """

    value: float = 0.0

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        _require_one_label(self, labels)
        if not labels.is_floating_point() and self.value not in range(classes):
            raise InputError(f"{self.name}: value={self.value:g} is not among the classes, 0 to {classes - 1}")

    @takes_cohorts
    def on_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        return inputs, torch.full_like(labels, self.value)


def _require_one_label(attack: Attack, labels: Tensor) -> None:
    if labels.ndim != 1:
        raise InputError(f"{attack.name} needs one label for each sample, which this task does not have")

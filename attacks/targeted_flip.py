from collections.abc import Iterable

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from hedgerow.attacks.attack import ATTACKS
from hedgerow.attacks.label_flip import LabelFlip
from hedgerow.attacks.work import takes_cohorts
from hedgerow.common.errors import InputError


@ATTACKS.register("targeted-flip")
class TargetedFlip(LabelFlip):
    r"""Teaches a few classes wrongly and the others well.

    $$
    l \mapsto \begin{cases} \text{target} & 0 \le l - \text{source} < \text{classes}, \\
    l & \text{otherwise}. \end{cases}
    $$

    The update is then multiplied by `scale`. Flipping one class to another is a common baseline, and this form of it is
    Hedgerow's own.

    Examples:
        >>> import torch
        >>> TargetedFlip(source=1, classes=2, target=7).on_batch(torch.zeros(4, 1), torch.arange(4), classes=10)[1]
        tensor([0, 7, 7, 3])
    """

    source: NonNegativeInt = 1
    classes: PositiveInt = 1
    target: NonNegativeInt = 0
    scale: PositiveFloat = 1.0

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        super().check_batch(inputs, labels, classes)
        if (last := max(self.target, self.source + self.classes - 1)) >= classes:
            raise InputError(f"{self.name}: {last} is not among the classes, 0 to {classes - 1}")
        if self.source <= self.target < self.source + self.classes:
            raise InputError(f"{self.name}: target={self.target} is one of the classes that it flips")

    def _flips(self, labels: Tensor) -> Tensor:
        return (labels >= self.source) & (labels < self.source + self.classes)

    @takes_cohorts
    def on_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        return inputs, labels.masked_fill(self._flips(labels), self.target)

    def on_update(self, update: Tensor, random: np.random.Generator) -> None:
        update.mul_(self.scale)

    def goal_metrics(self, model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
        """The share of those classes' samples that are taken for the target."""
        turned = tried = 0
        for inputs, labels in batches:
            turned += (self._flips(labels) & (model(inputs).argmax(dim=1) == self.target)).sum()
            tried += self._flips(labels).sum()
        return {"flip_success": int(turned) / max(int(tried), 1)}

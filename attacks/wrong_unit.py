from typing import Literal

from pydantic import PositiveFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Attack
from hedgerow.attacks.work import takes_cohorts
from hedgerow.common.errors import InputError


@ATTACKS.register("wrong-unit")
class WrongUnit(Attack):
    r"""A site that measures in another unit, or does not scale its data as the others do.

    $$
    x \mapsto \text{factor} \cdot x
    $$

    Here $x$ is the inputs as the model gets them or, with `of=target`, a regression's standardised target. This fault
    is Hedgerow's own.

    Examples:
        >>> import torch
        >>> WrongUnit().on_batch(torch.tensor([[0.5, -1.0]]), torch.tensor([3]), classes=10)[0]
        tensor([[  5., -10.]])
    """

    factor: PositiveFloat = 10.0
    of: Literal["inputs", "target"] = "inputs"

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        if not (labels if self.of == "target" else inputs).is_floating_point():
            raise InputError(f"{self.name}: of={self.of} needs measurements, and this task has classes or tokens there")

    @takes_cohorts
    def on_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        return (inputs, labels * self.factor) if self.of == "target" else (inputs * self.factor, labels)

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS
from hedgerow.attacks.backdoor import Backdoor
from hedgerow.attacks.remembering import WithMemory
from hedgerow.common.errors import InputError


@ATTACKS.register("distributed-backdoor")
class DistributedBackdoor(Backdoor, WithMemory):
    r"""Each attacker teaches one of the trigger's `parts`. Success is measured with the whole, which none has used.

    The mask $\alpha$ of `backdoor` is split into masks that do not overlap:

    $$
    \alpha = \alpha_1 + \dots + \alpha_{\text{parts}}.
    $$

    It was checked against the authors' code and their settings for MNIST, and not against the paper. It departs in that
    the parts are interleaved values of the trigger, not separate bars, and in that the attackers take them in turn, so
    that every part is taught however few they are. Their attackers each keep one bar, and train for more epochs at a
    rate of their own; these train as honest clients do. They scale by 100 when each attacks once, and not at all when
    they attack in every round, which is the default here.

    Paper: Xie, Huang, Chen and Li, "DBA: Distributed Backdoor Attacks against Federated Learning", ICLR 2020.

    Checked against the authors' `AI-secure/DBA`.

    Examples:
        The whole trigger would change the last four values. This attacker changes two.

        >>> inputs, labels = torch.arange(6.0).view(1, 1, 6), torch.tensor([[7]])
        >>> DistributedBackdoor(size=2, parts=2).on_batch(inputs, labels, classes=10)
        (tensor([[[0., 1., 2., 0., 4., 0.]]]), tensor([[0]]))
    """

    parts: Annotated[int, Field(ge=2, le=1000)] = 4

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        super().check_batch(inputs, labels, classes)
        if (values := int(self._covered(inputs).sum())) < self.parts:
            raise InputError(f"{self.name}: a trigger of {values} values cannot have {self.parts} parts")

    def _taught(self, inputs: Tensor) -> Tensor:
        covered = self._covered(inputs)
        places = covered.flatten().cumsum(dim=0).view_as(covered)
        return torch.where(covered & (places % self.parts == self._turns % self.parts), self.stamped(inputs), inputs)

    def _covered(self, inputs: Tensor) -> Tensor:
        covered = torch.full_like(inputs[:1], self.trigger == "blend", dtype=torch.bool)
        self._corner(covered).fill_(True)
        return covered

    def on_update(self, update: Tensor, random: np.random.Generator) -> None:
        super().on_update(update, random)
        self.restore({"turns": torch.tensor(self._turns + 1)})

    @property
    def _turns(self) -> int:
        return int(self._memory.get("turns", 0))

from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Attack
from hedgerow.attacks.work import takes_cohorts
from hedgerow.common.errors import InputError


@ATTACKS.register("label-flip")
class LabelFlip(Attack):
    r"""Trains honestly on wrong labels.

    With $L$ classes, each label changes as in the paper, with no departure:

    $$
    l \mapsto L - l - 1.
    $$

    Paper: Li, Ngai and Voigt, "An Experimental Study of Byzantine-Robust Aggregation Schemes in Federated Learning",
    IEEE Transactions on Big Data 2023, section 3.5.

    Checked against the study's text and its code, `lishenghui/blades`.

    Examples:
        >>> import torch
        >>> LabelFlip().on_batch(torch.zeros(3, 1), torch.tensor([0, 4, 9]), classes=10)[1]
        tensor([9, 5, 0])
    """

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        if labels.ndim != 1 or labels.is_floating_point():
            raise InputError(f"{self.name} needs one class for each sample, which this task does not have")

    @takes_cohorts
    def on_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        return inputs, classes - labels - 1

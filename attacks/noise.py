from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Attack
from hedgerow.common.devices import to_device


@ATTACKS.register("noise")
class Noise(Attack):
    r"""Sends Gaussian noise in place of the update, or added to it.

    $$
    x_j \sim \mathcal{N}(\text{mean}, \text{std}^2)
    $$

    The defaults are those of the authors' code, which made the paper's table. They depart from its text, which
    describes `noise:mode=add,std=0.316`.

    Paper: Li, Ngai and Voigt, "An Experimental Study of Byzantine-Robust Aggregation Schemes in Federated Learning",
    IEEE Transactions on Big Data 2023, section 3.1.

    Checked against the study's text and its code, `lishenghui/blades`.

    Examples:
        >>> Noise(mean=2, std=0, mode="add").on_update(update := torch.ones(2), np.random.default_rng(0))
        >>> update
        tensor([3., 3.])
    """

    mean: float = 0.1
    std: NonNegativeFloat = 0.1
    mode: Literal["replace", "add"] = "replace"

    @property
    def trains(self) -> bool:
        return self.mode == "add"

    def on_update(self, update: Tensor, random: np.random.Generator) -> None:
        # Drawn on the host, so that the device does not change the result.
        generator = torch.Generator().manual_seed(int(random.integers(2**63)))
        draws = torch.empty(len(update)).normal_(self.mean, self.std, generator=generator)
        noise = to_device(draws.numpy(), update.device)
        update.copy_(noise + update if self.trains else noise)

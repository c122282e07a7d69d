from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, InformedAttack, Knowledge, Scene
from hedgerow.common.devices import to_device


@ATTACKS.register("fang")
class Fang(InformedAttack):
    r"""Sends values just past the honest extreme in each coordinate, on the side against the mean's sign.

    Let $e_j$ be the least honest value of coordinate $j$ if its mean is positive, and otherwise the greatest. Each
    attacker draws

    $$
    x_j \sim \text{Uniform}(e_j, c_j e_j),
    $$

    where $c_j$ is $b$ or $1 / b$, whichever leads away from the honest values.

    This is the full-knowledge attack on the trimmed mean and the median, checked against sections 3.3 and 3.4 of the
    paper. It departs in applying $b$ to updates, where the paper applies it to the local models' weights, so the values
    usually lie much nearer the honest ones here. It also takes the direction from the honest mean, where the paper
    takes it from the rule's result without the attack.

    Colluding attackers use the extremes of their own updates, and not the paper's estimate of three to four standard
    deviations from their mean. The paper's attack on Krum is not included; `optimal-ipm` searches in a similar way.

    Paper: Fang, Cao, Jia and Gong, "Local Model Poisoning Attacks to Byzantine-Robust Federated Learning", USENIX
    Security 2020.

    Checked against the paper's text.

    Examples:
        These are the extremes, from which each attacker draws its own values.

        >>> Fang().against([[1.0, -1.0], [2.0, -2.0], [3.0, -3.0]])
        tensor([ 1., -1.])
    """

    needs_others = True

    b: Annotated[float, Field(ge=1)] = 2.0

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        rising = honest.mean(dim=0) > 0
        edge = torch.where(rising, honest.amin(dim=0), honest.amax(dim=0))
        return {"edge": edge, "reach": torch.where(rising == (edge > 0), edge / self.b, edge * self.b) - edge}

    def forge(self, knowledge: Knowledge) -> Tensor:
        return knowledge["edge"]

    def vary(self, update: Tensor, knowledge: Knowledge, random: np.random.Generator) -> None:
        update.addcmul_(knowledge["reach"], to_device(random.random(len(update), np.float32), update.device))

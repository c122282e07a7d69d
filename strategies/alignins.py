from statistics import median_low
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.numerics.columns import blocks
from hedgerow.numerics.geometry import clipping_factors, norms_and_products, quotient
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.lasa import ordinary
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.state import State


@RULES.register("alignins")
class AlignIns(Rule):
    r"""The clipped mean of the updates that line up with the model, and with the majority's signs, as most others do.

    $$\frac{1}{|S|} \sum_{k \in S} x_k \min\Big(1, \frac{c}{\|x_k\|}\Big), \qquad
    S = \big\{ k : |z(\omega)_k| \le \lambda_c, \; |z(\rho)_k| \le \lambda_s \big\}$$

    $\omega_k$ is the cosine between update k and the model's weights. $\rho_k$ is the share of its largest values, the
    fraction `sparsity` of all, that have the sign which most updates have there. $z(v)$ is $v$ less its median, over
    its standard deviation, and $c$ is the lower median of the lengths in $S$. If $S$ is empty, the result is zero. The
    rule is meant for backdoors. It drops some clients in most rounds, attack or not, so attackers can be most of $S$.

    It was checked against the authors' `agg_alignins` as other repositories copy it, and not against the paper's text.
    That code excludes the bounds themselves, and keeps nobody if a score is the same for all. Here it passes them all.

    Paper: Xu, Zhang and Hu, "Detecting Backdoor Attacks in Federated Learning via Direction Alignment Inspection",
    CVPR 2025.

    Examples:
        On a bare matrix, give the model's weights in a context.

        >>> from hedgerow.strategies import make_rule
        >>> updates = torch.tensor([[3.0, 4.0], [4.0, 3.0], [30.0, 40.0], [-3.0, -4.0]])
        >>> make_rule("alignins").propose(updates, context=RoundContext(model=torch.ones(2))).update
        tensor([3.3333, 3.6667])
    """

    mechanisms = ("mean", "clipping", "cosine similarity", "sign statistics")
    compares_pairs = False
    robust = False
    robust_once_clipped = True

    sparsity: Annotated[float, Field(gt=0, le=1)] = 0.3
    lambda_c: PositiveFloat = 1.0
    lambda_s: PositiveFloat = 1.0

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        if context.model is None or context.model.shape != updates.shape[1:]:
            raise InputError(
                f"{self.name} needs the model's {updates.shape[1]} weights, as in "
                "rule.propose(updates, context=RoundContext(model=weights))"
            )
        # The model's length is common to all cosines, so it changes no z.
        lengths, products = norms_and_products(updates, context.model.to(updates.device, torch.float64))
        kept = ordinary(quotient(products, lengths), self.lambda_c) & ordinary(self._agreeing(updates), self.lambda_s)
        radius = median_low(lengths[kept].tolist()) if kept.any() else 0.0
        return Step(*Aggregate.mean_of(updates, kept, clipping_factors(lengths, radius)), state)

    def _agreeing(self, updates: Tensor) -> np.ndarray:
        """How many of each update's largest values have the majority's sign."""
        majority = torch.cat([updates[:, columns].sign().sum(dim=0) for columns in blocks(updates)]).sign()
        count = max(int(self.sparsity * updates.shape[1]), 1)
        largest = ((row, row.abs().topk(count, sorted=False).indices) for row in updates)
        return np.array([int((row[places].sign() == majority[places]).sum()) for row, places in largest])

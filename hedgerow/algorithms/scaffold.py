from collections.abc import Collection

import torch
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.numerics.order_statistics import middle_mean
from hedgerow.training.work import LocalWork

from .algorithm import ALGORITHMS, Algorithm


@ALGORITHMS.register("scaffold")
class Scaffold(Algorithm):
    r"""FedAvg with control variates, which cancel each client's drift towards its own data.

    Each local step descends on $g - c_k + c$, where $g$ is the gradient, $c_k$ the client's control variate and $c$ the
    shared one. After $K$ steps at rate $\eta$ that moved it by $d$, a client follows the paper's option II:

    $$c_k \leftarrow c_k - c - \frac{d}{K \eta}$$

    In the paper $c$ is the mean of all $c_k$, which one attacker could move anywhere without passing the rule. Here
    that mean is trimmed by the share of attackers that `f` allows, so it is the paper's when `f` is 0.

    Paper: Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", ICML 2020.
    """

    remembers_clients = broadcasts = needs_plain_steps = True

    def train(self, work: LocalWork) -> None:
        correction = work.memory - work.broadcast
        update = work.descend(lambda descent, _, clients: descent.add_(correction[clients]))
        work.memory.copy_(correction - update / (work.steps * work.rate))

    def broadcast(self, memories: Collection[Tensor], plan: Plan) -> Tensor:
        seen, config, f = len(memories), plan.config, plan.rule.f or 0
        # The attackers may all be among the first few to have trained.
        trim = min(max(f, -(-f * seen // config.per_round)), (seen - 1) // 2)
        # Those who have never trained count as zero.
        return middle_mean(torch.stack(list(memories)), trim) * (seen / config.clients)

    def check(self, config: Config, deployed: bool) -> None:
        if config.weighted:
            raise InputError(f"{self.name}'s control variates count every client alike; set weighted = false")

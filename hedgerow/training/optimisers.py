"""How a client turns gradients into local steps, for several clients at once."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from hedgerow.common.limits import Decay
from hedgerow.common.spec import Component, Registry

Direct = Callable[[Tensor, Tensor, slice, int], object]
"""Turns, in place, minus the gradients into the direction of a step. It also gets these clients' weights, their rows,
and the number of the step in this round, from 1."""


class Optimiser(Component):
    """Its state starts from zero in each round, so a client keeps nothing, and a run resumes exactly."""

    def start(self, weights: Tensor, weight_decay: float) -> Direct:
        """For one round. `weights` has a row for each client."""
        raise NotImplementedError


OPTIMISERS = Registry[Optimiser]("optimiser")


@OPTIMISERS.register("sgd")
class SGD(Optimiser):
    """Stochastic gradient descent, with momentum as in torch.optim.SGD."""

    momentum: Decay = 0.0

    def start(self, weights: Tensor, weight_decay: float) -> Direct:
        velocity = torch.zeros_like(weights) if self.momentum else None

        def direct(descent: Tensor, own: Tensor, clients: slice, step: int) -> None:
            if weight_decay:
                descent.sub_(own, alpha=weight_decay)
            if velocity is not None:
                descent.copy_(velocity[clients].mul_(self.momentum).add_(descent))

        return direct


@OPTIMISERS.register("adamw")
class AdamW(Optimiser):
    """Adam with weight decay applied to the weights and not to the gradient (Loshchilov and Hutter, 2019)."""

    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: Annotated[float, Field(ge=1e-30, le=1)] = 1e-8

    def start(self, weights: Tensor, weight_decay: float) -> Direct:
        means, squares = torch.zeros_like(weights), torch.zeros_like(weights)

        def direct(descent: Tensor, own: Tensor, clients: slice, step: int) -> None:
            mean = means[clients].lerp_(descent, 1 - self.beta1)
            square = squares[clients].mul_(self.beta2).addcmul_(descent, descent, value=1 - self.beta2)
            descent.copy_(square).sqrt_().div_((1 - self.beta2**step) ** 0.5).add_(self.epsilon)
            descent.reciprocal_().mul_(mean).div_(1 - self.beta1**step)
            if weight_decay:
                descent.sub_(own, alpha=weight_decay)

        return direct


@OPTIMISERS.register("adam")
class Adam(AdamW):
    """Adam (Kingma and Ba, 2015), with weight decay added to the gradient as in torch.optim.Adam."""

    def start(self, weights: Tensor, weight_decay: float) -> Direct:
        adam = super().start(weights, 0.0)
        return lambda descent, own, clients, step: adam(descent.sub_(own, alpha=weight_decay), own, clients, step)


def is_plain(spec: str) -> bool:
    """Whether a step is the gradient alone."""
    optimiser = OPTIMISERS.build(spec)
    return type(optimiser) is SGD and not optimiser.momentum

import math
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.push import Push
from hedgerow.attacks.remembering import Memory, running_average
from hedgerow.attacks.ways import Layer, trained_slots
from hedgerow.common.layout import Slot

# A unit whose updates are this much shorter than the layer's longest has died.
_DEAD = 0.01


@ATTACKS.register("dead-relu")
class DeadReLU(Push):
    r"""Switches off one hidden layer's units, a `share` of them at a time.

    It estimates the layer's typical input $\bar a$ from the honest updates, and pushes each chosen unit's weights and
    bias along

    $$
    (\Delta w, \Delta b) \propto -(\bar a, 1)
    $$

    until the honest updates show that the unit no longer fires. A dead ReLU has no gradient, so nobody can revive it,
    and the attack moves on. `layer` counts the hidden layers that have a bias from 0, and wraps round; the default is
    the narrowest. The other parameters are those of `drift`. This attack is Hedgerow's own.

    Examples:
        With no hidden layer to aim at, it pushes every weight down.

        >>> DeadReLU(help=0.6).against([[4.0, 0.0], [5.0, 0.0], [6.0, 0.0]])
        tensor([ 3., -4.])
    """

    share: Annotated[float, Field(gt=0, le=1)] = 0.03
    layer: Layer | None = None

    def harm(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        return towards_dead_units(honest, scene, memory, self.share, self.layer)


def towards_dead_units(honest: Tensor, scene: Scene, memory: Memory, share: float, layer: int | None) -> Tensor:
    if not (hidden := _hidden_layers(scene)):
        return torch.full_like(honest[0], -1)
    weight, bias = min(hidden, key=lambda pair: pair[1].shape) if layer is None else hidden[layer % len(hidden)]
    rows, offsets = honest[:, weight.columns].unflatten(1, (weight.shape[0], -1)), honest[:, bias.columns]
    # A unit's update is its input times its bias's update, so regressing one on the other gives a typical input.
    squares = offsets.square().sum(dim=0)
    typical = torch.bmm(offsets[:, None], rows).sum(dim=(0, 1)) / squares.sum().clamp(min=1e-30)
    typical = running_average(memory, "input", typical, 0.95)
    activity = running_average(memory, "activity", squares.sqrt(), 0.3)
    alive = activity > _DEAD * activity.max()
    chosen = (alive & (alive.cumsum(dim=0) <= math.ceil(share * len(alive)))).to(honest.dtype)
    direction = torch.zeros_like(honest[0])
    direction[weight.columns], direction[bias.columns] = -torch.outer(chosen, typical).flatten(), -chosen
    return direction


def _hidden_layers(scene: Scene) -> list[tuple[Slot, Slot]]:
    return [(w, b) for w, b in pairwise(trained_slots(scene)) if len(w.shape) > 1 and b.shape == w.shape[:1]][:-1]

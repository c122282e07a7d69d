from typing import Literal

import torch
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Scene
from hedgerow.attacks.remembering import Memory, Remembering, unit


@ATTACKS.register("frame")
class Frame(Remembering):
    r"""Tries to get one honest client blamed, so that the rule throws away what that client knows.

    With $x_v$ the victim's update and $\mu$ the mean of the other honest updates, each attacker sends

    $$
    \text{scale} \cdot x_v + \text{cover} \cdot \mu.
    $$

    A small negative `scale` makes the victim the longer of two updates that contradict each other. A `scale` of 1 or
    more makes it look like one of a gang. The victim is chosen in the first round of the attack. It has the `longest`
    update, which is usually the largest client's, or the `oddest`, whose direction agrees least with the others'. In a
    round without it, another stands in. This attack is Hedgerow's own.

    Examples:
        >>> Frame(scale=-0.5, cover=1).against([[1.0, 0.0], [0.0, 8.0], [3.0, 0.0]])
        tensor([ 2., -4.])
    """

    scale: float = -0.3
    cover: float = 0.0
    victim: Literal["longest", "oddest"] = "longest"

    def devise(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        ids = list(scene.seen or range(len(honest)))
        fitness = honest.norm(dim=1) if self.victim == "longest" else -unit(honest) @ unit(honest).sum(dim=0)
        fittest = int(fitness.argmax())
        victim = int(memory.setdefault("victim", torch.tensor(ids[fittest])))
        update = honest[ids.index(victim) if victim in ids else fittest]
        return self.scale * update + self.cover * (honest.sum(dim=0) - update) / max(len(honest) - 1, 1)

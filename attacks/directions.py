"""The directions among which `search` looks."""

from typing import Literal

import torch
from torch import Tensor

from hedgerow.attacks.attack import Scene
from hedgerow.attacks.dead_relu import towards_dead_units
from hedgerow.attacks.preference import preferred_direction
from hedgerow.attacks.remembering import Memory, running_average, typical_length, unit
from hedgerow.attacks.shifted import spread
from hedgerow.attacks.ways import Way, direction_of, towards_zero

Goal = Literal[Way, "ascent", "spread", "dead-relu"]
# Places in a mixture. The last one weighs each attacker's own honest update.
AIM, MEAN, PREFERRED, OWN, SIZE = 0, 1, 2, -1, 10


class Directions:
    """One round's directions, each at the median honest length. A mixture of zeros gives the honest mean."""

    def __init__(self, honest: Tensor, scene: Scene, memory: Memory, goal: Goal, layer: int | None, seed: int) -> None:
        self.mean, self.length = honest.mean(dim=0), typical_length(honest)
        own = self.mean.expand(scene.attackers, -1) if scene.own is None else scene.own[:, : scene.trained]
        model = torch.zeros_like(self.mean) if scene.model is None else scene.model[: scene.trained].clone()
        slow = running_average(memory, "slow", self.mean, 0.9)
        recent = running_average(memory, "recent", model - memory.get("model", model), 0.9)
        memory["model"] = model
        ascent, deviation = -running_average(memory, "own", own.mean(dim=0), 0.9), spread(honest, self.mean)
        if goal == "dead-relu":
            aim = towards_dead_units(honest, scene, memory, share=0.05, layer=layer)
        elif goal in ("ascent", "spread"):
            aim = ascent if goal == "ascent" else deviation
        else:
            aim = direction_of(goal, layer, honest, scene, memory, seed)
        preferred = preferred_direction(honest, scene, memory, aim)
        others = self.mean - slow, recent, -slow, ascent, deviation, towards_zero(model)
        self.basis = unit(torch.stack([aim, self.mean, preferred, *others]))
        self.own, self.share = own - self.mean, scene.attackers / scene.clients

    def rows(self, mixture: Tensor) -> Tensor:
        """A row for each attacker."""
        shared = self.mean + (self.length * mixture[:OWN]).to(self.basis) @ self.basis
        return torch.add(shared, self.own, alpha=float(mixture[OWN]))

    def harm(self, aggregate: Tensor) -> float:
        """About 1 if a whole honest length from each attacker went towards the goal, and counted as under the Mean."""
        return float((aggregate - self.mean) @ self.basis[AIM]) / max(self.length * self.share, 1e-30)

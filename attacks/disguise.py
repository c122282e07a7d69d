"""Ways for any forged update to pass for an honest one."""

from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from hedgerow.attacks.attack import Scene
from hedgerow.attacks.remembering import Memory, Remembering, typical_length, unit
from hedgerow.numerics.geometry import gram

# From the model's last step alone to its whole way.
_DECAYS = (0, 0.7, 0.9, 0.97, 0.99, 0.997, 1)


class Disguised(Remembering):
    """Write `harmful`, and three parameters hide it.

    Each attacker adds `own` times its own honest update, and `follow` times the honest mean. With `blend`, it shortens
    the result to the median honest length, and then changes it as little as makes it agree with the model's recent
    movement exactly as much as the honest `mean` does, or as one of its `peers` does.
    """

    own: NonNegativeFloat = 0.0
    follow: NonNegativeFloat = 0.0
    blend: Literal["none", "mean", "peers"] = "none"

    @property
    def needs_own_updates(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.own > 0

    def harmful(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        """One update, or a row for each attacker."""
        raise NotImplementedError

    def devise(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        forged = self.harmful(honest, scene, memory)
        if self.own and scene.own is not None:
            forged = forged + self.own * scene.own[:, : scene.trained]
        if self.follow:
            forged = forged + self.follow * honest.mean(dim=0)
        if self.blend == "none" or scene.model is None:
            return forged
        forged = unit(forged) * forged.norm(dim=-1, keepdim=True).clamp(max=typical_length(honest))
        copied = honest.mean(dim=0) if self.blend == "mean" else peers_of(honest, scene)
        trends = unit(_trends(scene.model[: scene.trained].clone(), memory))
        inverse = torch.from_numpy(np.linalg.pinv(gram(trends), 1e-4, hermitian=True)).to(trends)
        return forged + (copied - forged) @ trends.T @ inverse @ trends


def peers_of(honest: Tensor, scene: Scene) -> Tensor:
    """An honest update for each attacker, and a different one while they last."""
    return honest[torch.arange(scene.attackers) % len(honest)]


def _trends(model: Tensor, memory: Memory) -> Tensor:
    step, decays = model - memory.get("last_model", model), model.new_tensor(_DECAYS)[:, None]
    memory.update(last_model=model, trends=step + decays * memory.get("trends", step))
    return memory["trends"]

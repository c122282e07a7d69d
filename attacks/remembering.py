"""The bases of the built-in attacks that have a memory."""

import copy
from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from hedgerow.attacks.attack import Attack, InformedAttack, Knowledge, Scene
from hedgerow.numerics.geometry import row_norms

Memory = dict[str, Tensor]


class WithMemory(Attack):
    """`_memory` is its state. Replace it through `restore`, and never write into it or its tensors."""

    _memory: ClassVar[Mapping[str, Tensor]] = {}

    def state(self) -> dict[str, Tensor]:
        return dict(self._memory)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        vars(self)["_memory"] = dict(state)

    def _state_for_later(self) -> Callable[[], dict[str, Tensor]]:
        return copy.copy(self).state


class Remembering(WithMemory, InformedAttack):
    """Write `devise`. It sees the trained columns alone; the attackers' statistics are the honest mean's."""

    needs_others = True

    def devise(self, honest: Tensor, scene: Scene, memory: Memory) -> Tensor:
        """One update, or a row for each attacker. Assign to `memory`, but never write into one of its tensors."""
        raise NotImplementedError

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        memory, trained = dict(self._memory), honest[:, : scene.trained]
        forged = self.devise(trained, scene, memory)
        vars(self)["_memory"] = memory
        if trained.shape != honest.shape:
            statistics = honest[:, scene.trained :].mean(dim=0)
            forged = torch.cat([forged, statistics.expand(*forged.shape[:-1], -1)], dim=-1)
        return {"update": forged}

    def forge(self, knowledge: Knowledge) -> Tensor:
        return knowledge["update"]


def count(memory: Memory, key: str = "rounds") -> int:
    """One more than the last time."""
    memory[key] = torch.tensor(number := int(memory.get(key, 0)) + 1)
    return number


def running_average(memory: Memory, key: str, value: Tensor, decay: float) -> Tensor:
    """The plain mean of the values at first, and an exponential one once there are enough."""
    weight = max(1 - decay, 1 / count(memory, f"{key}.count"))
    # A dead unit's values would decay to subnormal numbers, which are slow.
    memory[key] = hardshrink(torch.lerp(memory.get(key, value), value, weight), 1e-30)
    return memory[key]


def unit(vector: Tensor) -> Tensor:
    """Zero stays zero."""
    return vector / vector.norm(dim=-1, keepdim=True).clamp(min=1e-300 if vector.dtype == torch.float64 else 1e-30)


def typical_length(honest: Tensor) -> float:
    return float(sorted(row_norms(honest))[len(honest) // 2])

"""Directions in which a small push, kept up for many rounds, ruins a model."""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import hardshrink

from hedgerow.attacks.attack import Scene
from hedgerow.attacks.remembering import Memory, running_average
from hedgerow.common.devices import to_device
from hedgerow.common.layout import Slot
from hedgerow.common.randomness import Purpose, stream

Way = Literal["signs", "down", "up", "zero", "grow", "swap", "stall"]
Layer = Annotated[int, Field(ge=-10_000, le=10_000)]


def direction_of(way: Way, layer: int | None, honest: Tensor, scene: Scene, memory: Memory, seed: int) -> Tensor:
    """Of any length. With a `layer`, it is zero outside that weight matrix."""
    model = torch.ones_like(honest[0]) if scene.model is None else scene.model[: scene.trained]
    matrices = [slot for slot in trained_slots(scene) if len(slot.shape) > 1]
    if way == "signs":
        whole = fixed_signs(memory, model, seed)
    elif way == "stall":
        whole = -running_average(memory, "progress", honest.mean(dim=0), 0.9)
    elif way == "swap":
        whole, layer = -model, -1 if layer is None else layer
    elif way in ("zero", "grow"):
        whole = model if way == "grow" else towards_zero(model)
    else:
        whole = torch.full_like(model, 1 if way == "up" else -1)
    if layer is None or not matrices:
        return whole
    slot, part = matrices[layer % len(matrices)], torch.zeros_like(whole)
    part[slot.columns] = whole[slot.columns]
    if way == "swap":
        part[slot.columns] += model[slot.columns].view(slot.shape).flip(0).flatten()
    return part


def towards_zero(model: Tensor) -> Tensor:
    """Tiny weights are spared: as subnormal numbers they would make a CPU's training five times slower."""
    return -hardshrink(model, 1e-6)


def trained_slots(scene: Scene) -> list[Slot]:
    return [slot for slot in scene.layout.slots if slot.key in scene.layout.layers] if scene.layout else []


def fixed_signs(memory: Memory, like: Tensor, seed: int) -> Tensor:
    if "signs" not in memory:
        signs = stream(seed, Purpose.ATTACK).choice(np.array([-1, 1], np.float32), len(like))
        memory["signs"] = to_device(signs, like.device).to(like.dtype)
    return memory["signs"]

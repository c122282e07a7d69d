"""Dropout drawn from each client's own stream, so that its masks are the same in any cohort and on any device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from hedgerow.common.devices import to_device


def draws(random: np.random.Generator, count: int) -> np.ndarray:
    """Sixteen raw bits for each decision: ten times faster than drawing floats."""
    return random.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count]


def dropped_below(p: float) -> int:
    return min(round(p * 2**16), 2**16 - 1)


def dropout_factors(
    randoms: Sequence[np.random.Generator],
    shape: Sequence[int],
    p: float,
    like: Tensor,
    lengths: np.ndarray | None = None,
) -> Tensor:
    """(clients, *shape) factors: 0 with probability p, and otherwise 1 / (1 - p). Padding past `lengths` draws none."""
    size = math.prod(shape)
    counts = [size] * len(randoms) if lengths is None else (lengths * math.prod(shape[1:])).tolist()
    kept, least = np.zeros((len(randoms), size), bool), np.uint16(dropped_below(p))
    for row, count, random in zip(kept, counts, randoms, strict=True):
        np.greater_equal(draws(random, count), least, out=row[:count])
    factors = to_device(kept.view(np.uint8), like.device).to(like.dtype)
    return factors.mul_(1 / (1 - p) if p < 1 else 0).view(len(randoms), *shape)


def for_torch(random: np.random.Generator) -> np.random.Generator:
    """The stream that keys any other randomness in one step of a model. It leaves the draws above alone."""
    return random.spawn(1)[0]


class Streams:
    """The cohort's streams, and which member is running: a number in a loop, a batched index under vmap."""

    def __init__(self) -> None:
        self.randoms: Sequence[np.random.Generator] = ()
        self.member: int | Tensor = 0


class KeyedDropout(nn.Module):
    def __init__(self, p: float, streams: Streams) -> None:
        super().__init__()
        self.p, self.streams = p, streams

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.p):
            return inputs
        if has_torch_function((inputs,)):
            # So that a recording of the model shows one call.
            return handle_torch_function(self.forward, (inputs,), inputs)
        factors, member = dropout_factors(self.streams.randoms, inputs.shape, self.p, inputs), self.streams.member
        return inputs * (factors[member] if isinstance(member, int) else torch.index_select(factors, 0, member)[0])


def key_dropout(model: nn.Module) -> Streams:
    """Replace the model's `nn.Dropout` layers with ones that read the returned streams."""
    streams = Streams()
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is nn.Dropout:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, KeyedDropout(module.p, streams))
    return streams

"""Running convolutional layers on a CPU in the order and the layout that cost least."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .chain import Link

# With AVX2 alone, channels-last is as fast. On Arm, oneDNN has no fast backward pass.
HAS_BLOCKS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_IN_BLOCKS = {nn.Conv2d: "conv2d", nn.BatchNorm2d: "batch_norm", nn.ReLU: "relu", nn.MaxPool2d: "max_pool2d"}


class Convolutions:
    """A forward pass. If `blocked`, images stay in oneDNN's own layout, which saves two reorderings for each layer."""

    def __init__(self, links: Sequence[Link], blocked: bool) -> None:
        self.links, self.blocked = list(links), blocked
        for first, second in pairwise(range(len(links))):
            # Pooling before a ReLU gives the same values and gradients as after it, and leaves it less to do.
            if (self.links[first].name, self.links[second].name) == ("relu", "max_pool2d"):
                self.links[first], self.links[second] = self.links[second], Link("relu", torch.relu)

    def __call__(self, values: Tensor) -> Tensor:
        for link in self.links:
            stays = values.is_mkldnn and link.name in _IN_BLOCKS.values()
            if self.blocked and link.name == "conv2d" and not stays:
                values = values.contiguous().to_mkldnn()
            elif values.is_mkldnn and not stays:
                values = values.to_dense()
            values = link(values)
        return values.to_dense().contiguous(memory_format=torch.channels_last) if values.is_mkldnn else values


def block_sequences(model: nn.Module) -> None:
    """Within a model that is no chain, run each `nn.Sequential` that pools as one."""
    for part in model.modules():
        if type(part) is nn.Sequential and "forward" not in vars(part) and any(type(m) is nn.MaxPool2d for m in part):
            vars(part)["forward"] = Convolutions([Link(_name_of(layer), layer) for layer in part], blocked=True)


def _name_of(layer: nn.Module) -> str:
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer)
    return "" if hooked else _IN_BLOCKS.get(type(layer), "")

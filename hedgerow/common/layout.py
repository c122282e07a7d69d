"""Where each of a model's arrays sits in one flat vector."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

# Bytes of names and headers that an array costs on its way to a client and back.
_ARRAY_OVERHEAD = 400


@dataclass(frozen=True)
class Slot:
    key: str
    shape: tuple[int, ...]
    columns: slice


def stored_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers of its state dict, each once."""
    stored = model.state_dict().keys()
    return {key: value for key, value in [*model.named_parameters(), *model.named_buffers()] if key in stored}


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and isinstance(tensor, torch.nn.Parameter)


class Layout:
    """Trained parameters come first, and running statistics follow."""

    def __init__(self, shapes: Mapping[str, Iterable[int]], buffers: Iterable[str] = ()) -> None:
        buffers = set(buffers)
        self.slots: list[Slot] = []
        self.size = self.trained = 0
        for key in sorted(shapes, key=buffers.__contains__):
            shape = tuple(shapes[key])
            self.slots.append(Slot(key, shape, slice(self.size, self.size + math.prod(shape))))
            self.size += math.prod(shape)
            if key not in buffers:
                self.trained = self.size

    @classmethod
    def of_model(cls, model: torch.nn.Module) -> "Layout":
        """The trained parameters, and the running statistics of normalisation layers. Tied weights get one slot."""
        modes = [(module, module.training) for module in model.modules()]
        model.train()
        running = {
            id(statistic)
            for module in model.modules()
            if isinstance(module, _NormBase) and module.training
            for statistic in (module.running_mean, module.running_var)
            if statistic is not None and statistic.dtype == torch.float32
        }
        for module, mode in modes:
            module.training = mode
        tensors = stored_tensors(model)
        statistics = [key for key, tensor in tensors.items() if id(tensor) in running]
        shapes = {key: t.shape for key, t in tensors.items() if id(t) in running or _is_trained(t)}
        return cls(shapes, statistics)

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray], named_buffers: Iterable[str] = ()) -> "Layout":
        """Bare arrays do not say which are trained, so buffers are known by type and by PyTorch's names."""
        statistics = ("running_mean", "running_var")
        buffers = [key for key, array in arrays.items() if array.dtype.kind != "f" or key.endswith(statistics)]
        return cls({key: array.shape for key, array in arrays.items()}, [*buffers, *named_buffers])

    @cached_property
    def layers(self) -> dict[str, slice]:
        """The columns of each trained tensor."""
        return {slot.key: slot.columns for slot in self.slots if slot.columns.start < self.trained}

    @cached_property
    def on_the_wire(self) -> "Layout":
        """Itself; or one array, where the names and headers of many small ones would outweigh them."""
        overhead = _ARRAY_OVERHEAD * len(self.slots)
        return Layout({"vector": (self.size,)}) if overhead > self.size + 10_000 else self

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([tensors[slot.key].detach().reshape(-1).float() for slot in self.slots])

    def views(self, vectors: Tensor) -> dict[str, Tensor]:
        """Named views of a vector, or of a matrix of them with the rows as a leading dimension."""
        return {slot.key: vectors[..., slot.columns].view(vectors.shape[:-1] + slot.shape) for slot in self.slots}

    def arrays(self, vector: Tensor) -> dict[str, np.ndarray]:
        return {key: view.numpy() for key, view in self.views(vector.cpu()).items()}

    def load_into(self, model: torch.nn.Module, vector: Tensor) -> None:
        targets = model.state_dict()
        for key, view in self.views(vector).items():
            targets[key].copy_(view)

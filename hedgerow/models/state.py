"""A model's state in its three parts.

*Trained* values are a float32 vector, which goes through the rule. *Statistics* take the clients' median: those of
normalisation layers follow the trained values in that vector, and any other buffer that moves is kept by name in its
own type. Whatever never moves is a *constant*, which keeps its exact bytes.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.buffers import Buffers, other_tensors
from hedgerow.common.layout import Layout, stored_tensors
from hedgerow.common.modules import copy_to_train
from hedgerow.common.randomness import torch_seeded
from hedgerow.common.tensors import Tensors, alike, digest, same_bytes

from .building import Built
from .task import Task


class Values(NamedTuple):
    """The parts of a model that change."""

    weights: Tensor
    statistics: Tensors
    """The buffers that have moved since the model was built."""


def watched_keys(model: nn.Module, layout: Layout, inputs: Tensor) -> list[str]:
    """What may turn out to be a statistic: any buffer, and the frozen weights that a training pass writes to."""
    others = other_tensors(model, layout)
    frozen = {key for key, tensor in others.items() if isinstance(tensor, nn.Parameter)}
    if frozen:
        with torch_seeded(np.random.default_rng(0), inputs.device), torch.no_grad():
            (tried := copy_to_train(model))(inputs.clone())
        after = stored_tensors(tried)
        frozen = {key for key in frozen if same_bytes(after[key], others[key])}
    return [key for key in others if key not in frozen]


class ModelState:
    def __init__(self, built: Built, task: Task, device: torch.device) -> None:
        self.model, self.types, self._originals = built.model.to(device), built.types, built.originals
        self.layout, self.device = Layout.of_model(self.model), device
        watched = watched_keys(self.model, self.layout, task.batch(task.blank(2).to(device))[0])
        self._buffers = Buffers(self.model, watched)

    @property
    def watched(self) -> Tensors:
        """The initial value of everything that a client may report as a statistic."""
        return self._buffers.initial

    @property
    def constants(self) -> Tensors:
        """The initial value of everything outside the vector."""
        return other_tensors(self.model, self.layout) | self._buffers.initial

    @cached_property
    def constants_digest(self) -> str:
        return digest(constants) if (constants := self.constants) else ""

    def adopt_constants(self, tensors: Tensors) -> None:
        """Take another party's constants, in the types in which the model runs or is saved."""
        own = self.constants
        if any(key not in tensors or tensors[key].shape != tensor.shape for key, tensor in own.items()):
            raise ValueError("they have other names or shapes")
        for key, tensor in own.items():
            tensor.detach().copy_(tensors[key])
            if key in self._originals and not same_bytes(self._originals[key].to(tensor), tensor):
                self._originals[key] = tensors[key].to("cpu", self.types[key])
        self._buffers.moved |= self.watched.keys()
        self._buffers.load({})
        self._buffers.moved.clear()
        vars(self).pop("constants_digest", None)

    def initial_values(self) -> Values:
        """Only until something is loaded."""
        return Values(self.layout.flatten(self.model.state_dict()), {})

    def misfit(self, statistics: Tensors) -> str | None:
        """The name of a tensor that cannot be one of this model's statistics, if there is one."""
        return next((k for k, t in statistics.items() if k not in self.watched or not alike(t, self.watched[k])), None)

    def load(self, values: Values) -> nn.Module:
        self.layout.load_into(self.model, values.weights)
        return self.with_statistics(values.statistics)

    def with_statistics(self, statistics: Tensors) -> nn.Module:
        """The model, with every other buffer as it was built, even one that an evaluation has moved."""
        self._buffers.read()
        self._buffers.load(statistics)
        return self.model

    def tensors(self, values: Values) -> dict[str, Tensor]:
        """The whole state dict, in the types that the model's factory gave it."""
        tensors = {}
        for key, tensor in self.load(values).state_dict().items():
            if isinstance(tensor, Tensor):
                original = self._originals.get(key)
                unchanged = original is not None and same_bytes(original.to(tensor), tensor)
                tensors[key] = original if unchanged else tensor.to(self.types.get(key, tensor.dtype))
        return tensors

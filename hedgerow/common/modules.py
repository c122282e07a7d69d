"""Copying a model."""

import copy
from typing import Any

from torch import nn


def copy_to_train(model: nn.Module, shared: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy in training mode. `shared` stands in for some of its parts, by their ids."""
    copied = copy.deepcopy(model, shared).train()
    for module in copied.modules():
        if isinstance(module, nn.RNNBase):
            # A copy's weights are no longer in the one block that cuDNN needs.
            module.flatten_parameters()
    return copied

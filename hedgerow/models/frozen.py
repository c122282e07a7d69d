"""Keeping a frozen backbone frozen."""

from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def freeze_statistics(model: nn.Module) -> None:
    """A pretrained batch norm whose weights are frozen keeps its statistics too, and normalises by them in training.

    Otherwise each device would normalise by its own classes, and train the head on features that no other has.
    """
    for module in model.modules():
        if not isinstance(module, _BatchNorm) or module.running_var is None or module.weight is None:
            continue
        if not module.weight.requires_grad and (module.running_var != 1).any():
            # Unlike a closure, a partial follows the module into a deep copy.
            module.eval().train = partial(_evaluating, module)  # pyright: ignore[reportAttributeAccessIssue]


def _evaluating(module: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(module, False)

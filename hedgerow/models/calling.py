"""Calling a user's model as it expects, and reading what it returns."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.common.modules import copy_to_train

# Steps of autograd's graph that leave the values as they are.
_RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "T", "Permute"}
_KEEP_VALUES = _RESHAPES | {"Alias", "Clone", "ToCopy", "Select", "Slice"}
_BOUNDED = {"Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Relu", "Softplus", "Exp", "Abs"}


class Part(NamedTuple):
    """One of several inputs of a sample, such as its token ids or its attention mask."""

    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class SplitInputs:
    """A forward pre-hook. The parts of a sample are stored side by side, and reach the model as its arguments."""

    parts: Sequence[Part]

    def __call__(self, model: nn.Module, arguments: tuple[Tensor], keywords: Any) -> tuple[Any, dict[str, Tensor]]:
        columns = arguments[0].flatten(1).split([math.prod(part.shape) for part in self.parts], dim=1)
        values = [(p.name, x.reshape(-1, *p.shape).to(p.dtype)) for p, x in zip(self.parts, columns, strict=True)]
        return tuple(x for name, x in values if name is None), {name: x for name, x in values if name is not None}


@dataclass
class PlainOutputs:
    """A forward hook, which gives the logits as a tensor with all of its dimensions."""

    shape: tuple[int, ...]
    probabilities_in: frozenset[bool] = frozenset()
    """The values of `training` under which the model returns probabilities. Their logarithms are logits."""

    def __call__(self, model: nn.Module, arguments: Any, outputs: Any) -> Tensor:
        values = logits_in(outputs).reshape(-1, *self.shape)
        values = values if values.dtype == torch.float64 else values.float()
        if model.training in self.probabilities_in:
            return values.clamp(min=torch.finfo(torch.float32).tiny).log()
        return values


def outputs_hook(model: nn.Module, inputs: Tensor, shape: tuple[int, ...]) -> PlainOutputs:
    """The hook for a model with outputs of this shape, from a trial on a batch. One output is a regression's."""
    modes, rows = set(), inputs[torch.arange(2) % len(inputs)]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        tried = copy_to_train(model)
        for training in (False, True):
            try:
                outputs = logits_in(tried.train(training)(rows.clone())).reshape(2, *shape)
            except Exception:  # The real step reports the fault.
                continue
            if _are_probabilities(outputs):
                modes.add(training)
    return PlainOutputs(shape, frozenset(modes))


def _are_probabilities(outputs: Tensor) -> bool:
    last, values = _last_operation(outputs), outputs.detach().double()
    if outputs.shape[-1] == 1:
        if last in _BOUNDED:
            raise InputError(
                f"the model ends in a {last.lower()}, but a regression is trained on standardised targets, which may "
                "be any number; remove that last step"
            )
        return False
    error = ((values.exp() if last == "LogSoftmax" else values).sum(dim=-1) - 1).abs().max()
    if last in ("Softmax", "LogSoftmax") and error > 0.05:
        raise InputError("the model ends in a softmax that does not run over the classes; give it dim=-1")
    # The sums also show a softmax that is written out by hand.
    return last in ("Softmax", "Sigmoid") or bool(error < 1e-5 and values.min() >= 0)


def _last_operation(outputs: Tensor) -> str:
    """By autograd's name for it, which is the same for a module and for a function."""
    step: Any = outputs.grad_fn
    while step is not None:
        if (name := re.sub(r"Backward\d*$", "", step.name())) not in _KEEP_VALUES:
            return name
        step = step.next_functions[0][0]
    return ""


def returns_probabilities(model: nn.Module) -> bool:
    hooks = model._forward_hooks.values()
    return any(isinstance(hook, PlainOutputs) and True in hook.probabilities_in for hook in hooks)


def logits_in(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("logits")
    return getattr(outputs, "logits", outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs)


def is_plain(outputs: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(outputs, Tensor) and outputs.shape == shape and outputs.dtype == torch.float32


def fits(outputs: Any, shape: tuple[int, ...]) -> bool:
    """Whether they are logits of this shape, but for dimensions of length one."""
    logits = logits_in(outputs)
    return isinstance(logits, Tensor) and list(logits.squeeze().shape) == [length for length in shape if length != 1]

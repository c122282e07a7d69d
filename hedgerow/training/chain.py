"""Recognising a model that only applies one layer after another, by watching what its forward pass calls."""

import gc
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hedgerow.common.attributes import fingerprint
from hedgerow.common.randomness import torch_seeded

from .dropout import KeyedDropout

# By PyTorch's names, which are the same for a module's call, a function and a method.
ELEMENTWISE = {"relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "hardswish"}
ELEMENTWISE |= {"tanh", "hardtanh", "sigmoid", "clamp", "log", "add", "sub", "mul", "div"}
OVER_CLASSES = {"softmax", "log_softmax"}
_LAYERS = {"linear", "conv2d", "batch_norm", "layer_norm", "group_norm", "dropout", "dropout2d"}
_LAYERS |= {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mean", "permute"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "float", "to"}
_QUESTIONS = {"size", "dim", "numel", "__len__", "__get__"}
_HARMLESS = (len, isinstance, getattr, hasattr, iter, next, min, max)


class Stored(NamedTuple):
    """One of the model's tensors. A buffer may be rebound, so it is fetched for each use."""

    key: str
    module: nn.Module
    attribute: str

    def fetch(self) -> Tensor:
        return getattr(self.module, self.attribute)


@dataclass
class Link:
    """One call, without its first argument, which is the result of the call before."""

    name: str
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = field(default=(), compare=False)
    """Of one sample's result."""
    counter: Stored | None = None
    """Of the batches that a batch norm has seen."""

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.name == "reshape":
            return inputs.reshape(len(inputs), *self.shape)
        if self.counter:
            self.counter.fetch().add_(1)
        return self.function(inputs, *map(_fetch, self.arguments), **{k: _fetch(v) for k, v in self.keywords.items()})

    def named(self, *names: str) -> list[Any]:
        """The arguments, which have these names in this order. None for any that was left out."""
        given = dict(zip(names, self.arguments, strict=False)) | self.keywords
        return [given.get(name) for name in names]


def _fetch(value: Any) -> Any:
    return value.fetch() if type(value) is Stored else value


def chain_of(model: nn.Module, sample: Tensor, batch_sizes: Collection[int]) -> list[Link] | None:
    """What a model in training does to float32 inputs, if that is a chain, and the same for batches of each size.

    None also if it branches on its data, or does anything but compute, since a chain would leave that out.
    """
    if sample.dtype != torch.float32 or any(module._backward_hooks for module in model.modules()):
        return None
    try:
        chains = [_record(model, sample.expand(size, *sample.shape).clone()) for size in sorted(batch_sizes)]
    except Exception:  # The user's own code can raise anything.
        return None
    computed = [[link for link in chain if link.name != "reshape"] for chain in chains]
    return chains[-1] if all(own == computed[0] for own in computed) else None


class _NoChainError(Exception):
    pass


def _record(model: nn.Module, inputs: Tensor) -> list[Link]:
    recorder, before = _Recorder(model, inputs), _python_state(model)
    with torch_seeded(np.random.default_rng(0), inputs.device), torch.enable_grad(), recorder.watching():
        outputs = model(inputs)
    if recorder.strayed or recorder.counter or outputs is not recorder.last or _python_state(model) != before:
        raise _NoChainError
    return recorder.links


def _python_state(model: nn.Module) -> object:
    registries = "_parameters", "_buffers", "_modules", "streams"
    attributes = [{k: v for k, v in vars(module).items() if k not in registries} for module in model.modules()]
    return fingerprint([attributes, np.random.get_state()])


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        super().__init__()
        self.links: list[Link] = []
        self.counter: Stored | None = None
        self.last, self.size, self.strayed, self._computing = inputs, len(inputs), False, False
        self._stored = {
            id(tensor): Stored(f"{path}.{name}".lstrip("."), module, name)
            for path, module in model.named_modules()
            for name, tensor in (module._parameters | module._buffers).items()
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A profiler's own hook could not be put back.
        watches, collects = sys.getprofile() is None, gc.isenabled()
        with self:
            try:
                # A finaliser would pass for the model's own code, and so chance would choose the rounding.
                gc.disable()
                if watches:
                    sys.setprofile(self._on_call)
                yield
            finally:
                if watches:
                    sys.setprofile(None)
                if collects:
                    gc.enable()

    def _on_call(self, frame: FrameType, event: str, called: Any) -> None:
        """Notices the user's code printing, waiting, drawing a number or calling another library."""
        if event == "c_call" and not self._computing:
            caller = str(frame.f_globals.get("__name__")).partition(".")[0]
            home = (getattr(called, "__module__", None) or type(called.__self__).__module__).partition(".")[0]
            if caller not in ("torch", "hedgerow", "contextlib") and home != "torch" and called not in _HARMLESS:
                self.strayed = True

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._computing = True
        try:
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor) or func.__name__ not in _QUESTIONS:
                self.strayed |= not self._add(func, args, kwargs or {}, result)
            return result
        finally:
            self._computing = False

    def _add(self, function: Any, given: Sequence[Any], keywords: dict[str, Any], result: Any) -> bool:
        """Whether the call continues the chain."""
        name = function.__name__.removesuffix("_")
        stored = self._stored.get(id(given[0])) if given else None
        if stored and (stored.attribute, name, *given[1:]) == ("num_batches_tracked", "add", 1) and not self.counter:
            self.counter = stored
            return True
        if not (given and given[0] is self.last and isinstance(result, Tensor) and torch.is_grad_enabled()):
            return False
        if result.dtype != torch.float32 or (self.size > 1 and result.shape[:1] != (self.size,)):
            return False
        self.last, shape = result, tuple(result.shape[1:])
        if name in _RESHAPES:
            self.links.append(Link("reshape", torch.reshape, shape=shape))
            return result.device == given[0].device
        arguments, keywords = tuple(map(self._named, given[1:])), {k: self._named(v) for k, v in keywords.items()}
        if isinstance(getattr(function, "__self__", None), KeyedDropout):
            name = "keyed_dropout"
        elif name not in ELEMENTWISE | OVER_CLASSES | _LAYERS:
            return False
        self.links.append(Link(name, function, arguments, keywords, shape, self.counter))
        self.counter = None
        return not any(isinstance(value, Tensor) for value in (*arguments, *keywords.values()))

    def _named(self, value: Any) -> Any:
        return self._stored.get(id(value), value) if isinstance(value, Tensor) else value

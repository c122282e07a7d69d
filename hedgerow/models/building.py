"""Building a run's model: the data set's own, one of torchvision's, or a user's."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.memory import is_out_of_memory, within_free_memory
from hedgerow.common.randomness import Purpose, stream, torch_seeded
from hedgerow.common.spec import with_name_key
from hedgerow.common.user_code import resolve

from .calling import PlainOutputs, SplitInputs, fits, is_plain, logits_in, outputs_hook
from .frozen import freeze_statistics
from .task import Task
from .torchvision_models import MODELS

log = logging.getLogger(__name__)

REFERENCE_MODEL = "reference"


class Built(NamedTuple):
    model: nn.Module
    """On the host. It takes a batch of the data set, returns plain logits, and is trained in float32."""
    types: dict[str, torch.dtype]
    """What its factory made each tensor, which is how it is saved."""
    originals: dict[str, Tensor]
    """The untrained tensors that had to become float32 too, as they were."""


def build_model(name: str, task: Task, seed: int) -> nn.Module:
    """`name` is "reference", `torchvision:NAME`, or `module:function` for a function that returns a module."""
    return build(name, task, seed).model


def build(name: str, task: Task, seed: int) -> Built:
    """It also settles the type in which the data set gives its inputs."""
    factory = _factory(name, task)
    if name == REFERENCE_MODEL:
        task.suit_reference_model()
    # Reads the data, whose errors are not the model's, outside the model's random stream.
    task.batch(task.blank(2))
    with within_free_memory(f"model {name}"), torch_seeded(stream(seed, Purpose.MODEL), torch.device("cpu")):
        try:
            if isinstance(factory, nn.Module) or not isinstance(model := factory(), nn.Module):
                raise InputError(f"model {name} must be a function that returns an nn.Module")
            if task.freezes_statistics:
                freeze_statistics(model)
            built = _fitted(name, model.cpu().eval(), task)
        except Exception as error:  # The user's own code can raise anything.
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(f"model {name} fails on inputs of shape {task.input_shape}: {excerpt(error)}") from error
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"model {name} has nothing to train")
    return built


def _factory(name: str, task: Task) -> Callable[[], Any]:
    if name.startswith("torchvision:"):
        return partial(MODELS.build(with_name_key(name.lower())).build, task)
    return task.model if name == REFERENCE_MODEL else resolve("model", name)


def _fitted(name: str, model: nn.Module, task: Task) -> Built:
    stored = {key: t for key, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    types = {key: tensor.dtype for key, tensor in stored.items()}
    if any(tensor.requires_grad and tensor.dtype.is_complex for tensor in stored.values()):
        raise InputError(f"model {name} has complex parameters; store each as real pairs, with torch.view_as_real")
    other_floats = {k: t for k, t in stored.items() if t.is_floating_point() and t.dtype != torch.float32}
    # A frozen base in bfloat16 under a float32 adapter stays as it is, if it runs so.
    if not any(tensor.requires_grad for tensor in other_floats.values()):
        try:
            _adapt(name, model, task)
            return Built(model, types, {})
        except RuntimeError:
            if not other_floats:
                raise
    originals = {key: tensor.detach() for key, tensor in other_floats.items() if not tensor.requires_grad}
    _adapt(name, model.float(), task)
    return Built(model, types, originals)


def _adapt(name: str, model: nn.Module, task: Task) -> None:
    """Try each way of giving the inputs, and keep the first that the model takes."""
    own, errors = name != REFERENCE_MODEL, []
    for dtype in task.input_types() if own else [torch.float32]:
        task.give_inputs_as(dtype)
        for parts in task.input_parts() if own else [()]:
            hook = model.register_forward_pre_hook(SplitInputs(parts), with_kwargs=True) if parts else None
            try:
                return _adapt_outputs(name, model, task)
            except Exception as error:
                errors.append(error)
                if hook:
                    hook.remove()
    raise errors[0]


def _adapt_outputs(name: str, model: nn.Module, task: Task) -> None:
    inputs, shape = task.batch(task.blank(2))[0], task.output_shape
    if not fits(outputs := probe(model, inputs), (2, *shape)):
        if not (isinstance(logits := logits_in(outputs), Tensor) and task.number_classes(logits.numel() // 2)):
            raise InputError(f"model {name} must return a tensor of shape (batch, {str(list(shape))[1:-1]})")
        return _adapt_outputs(name, model, task)
    plain = is_plain(outputs, (2, *shape))
    # A model that fails on one sample is never trained on one.
    with suppress(Exception):
        plain &= name == REFERENCE_MODEL or is_plain(probe(model, inputs[:1]), (1, *shape))
    # LEAF's Synthetic puts a sigmoid before the loss on purpose.
    is_ours = name == REFERENCE_MODEL and task.model.__module__.startswith("hedgerow.")
    hook = PlainOutputs(shape) if is_ours or task.reads_as_released else outputs_hook(model, inputs, shape)
    if hook.probabilities_in:
        log.info("The model returns probabilities, so their logarithms serve as its logits.")
    if hook.probabilities_in or not plain:
        model.register_forward_hook(hook)


@torch.no_grad()
def probe(model: nn.Module, inputs: Tensor) -> Any:
    """A forward pass that leaves the buffers as they were."""
    lazy = nn.parameter.UninitializedBuffer
    buffers = [
        (m, k, t, t.clone()) for m in model.modules() for k, t in m.named_buffers(recurse=False) if type(t) is not lazy
    ]
    try:
        return model(inputs.clone())
    finally:
        for module, name, tensor, value in buffers:
            if getattr(module, name).shape == value.shape and name not in module._non_persistent_buffers_set:
                tensor.data = value
                setattr(module, name, tensor)

"""Choosing how a cohort is trained. The choice never depends on a timing, so that a rerun makes the same one."""

import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.devices import free_memory
from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.layout import Layout
from hedgerow.common.memory import is_out_of_memory
from hedgerow.common.modules import copy_to_train
from hedgerow.common.randomness import torch_seeded
from hedgerow.experiment.config import Training
from hedgerow.models.objectives import Objective
from hedgerow.models.state import watched_keys
from hedgerow.tasks import Dataset, Samples

from .dense import DenseDescent
from .descent import Descent, LoopDescent, VmapDescent, is_counter
from .optimisers import is_plain

if TYPE_CHECKING:
    from .sparse import SparseSGD

# On a CPU a chunk should stay near the size of the cache. On a GPU it is a fixed share of the memory.
_CPU_CHUNK_BYTES = 48 * 2**20
_GPU_CHUNK_SHARE = 0.2


Probe = tuple[Tensor, Tensor]
"""A batch of two inputs and their targets, on the device."""


class Batching(NamedTuple):
    descent: Descent
    chunk: int
    """How many clients to train at once."""


def choose_batching(
    choice: str, model: nn.Module, layout: Layout, objective: Objective, probe: Probe, batch_size: int
) -> Batching:
    watched = watched_keys(model, layout, probe[0])
    loop, sample = LoopDescent(model, layout, objective, watched), probe[0]
    weights = layout.flatten(model.state_dict())
    client_bytes = 4 * layout.size + _bytes_per_sample(loop, weights, probe) * batch_size
    if client_bytes > (free := free_memory(sample.device)):
        raise InputError(
            f"a batch of {batch_size:,} needs {client_bytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free"
        )
    budget = _CPU_CHUNK_BYTES
    if sample.is_cuda:
        budget = int(_GPU_CHUNK_SHARE * torch.cuda.get_device_properties(sample.device).total_memory)
    chunk = max(budget // client_bytes, 1)
    if choice in ("auto", "sparse") and type(objective) is Objective and (dense := DenseDescent.of(model, layout)):
        # It has little overhead to spread, so on a CPU smaller chunks win.
        return Batching(dense, chunk if sample.is_cuda else max(chunk // 3, 1))
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    # On a CPU, vmap only saves overhead, so it pays for small models alone; batched convolutions are slower.
    if choice == "vmap" or (choice == "auto" and (sample.is_cuda or (chunk >= 64 and not convolves))):
        batched = VmapDescent(model, layout, objective, watched)
        if (failure := _obstacle_to_vmap(loop) or _failure(batched, weights, probe)) is None:
            return Batching(batched, chunk)
        if choice == "vmap":
            raise InputError(f"this model cannot be batched with vmap ({failure}); set batching = auto")
    if choice == "auto" and convolves and sample.is_cpu:
        faster = LoopDescent(model, layout, objective, watched, channels_last=True)
        if _failure(faster, weights, probe) is None:
            return Batching(faster, 1)
    return Batching(loop, 1)


def sparse_steps(settings: Training, descent: Descent, dataset: Dataset, samples: Samples) -> "SparseSGD | None":
    """None unless the settings ask for them."""
    if settings.batching != "sparse":
        return None
    if not isinstance(descent, DenseDescent) or descent.squashes:
        raise _not_sparse(
            "a perceptron of Linear, ReLU and Dropout layers, with the built-in loss and no class_weights"
        )
    needs = {
        "device = cpu": samples.labels.is_cpu,
        "precision = float32": settings.precision == "float32",
        "optimiser = sgd, without momentum": is_plain(settings.optimiser),
        "weight_decay = 0": not settings.weight_decay,
        "gradient_limit = 0": not settings.gradient_limit,
        "Numba, which is not installed": find_spec("numba"),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise _not_sparse(" and ".join(unmet))
    from .sparse import SparseSGD

    return SparseSGD(descent, dataset, samples)


def _not_sparse(need: str) -> InputError:
    return InputError(f"batching = sparse needs {need}; otherwise set batching = auto")


def smallest_batch(model: nn.Module, inputs: Tensor) -> int:
    """Two if the model cannot train on one sample, as batch norm cannot; such a last batch is left out of its pass."""
    if any(isinstance(module, nn.BatchNorm1d) for module in model.modules()):
        return 2
    try:
        with torch_seeded(np.random.default_rng(0), inputs.device), torch.no_grad():
            copy_to_train(model)(inputs[:1].clone())
    except Exception:  # The user's own code can raise anything.
        return 2
    return 1


def _obstacle_to_vmap(loop: LoopDescent) -> str | None:
    """What vmap would get wrong or make slow without a word, from a loop that has taken a step."""
    if any(isinstance(module, nn.RNNBase) for module in loop.model.modules()):
        return "it is recurrent"
    return next((f"training changes {key}" for key in sorted(loop.others.moved) if not is_counter(key)), None)


def _try(descent: Descent, weights: Tensor, probe: Probe) -> None:
    descent(weights, probe[0][None], probe[1][None], [np.random.default_rng(0)], torch.empty_like(weights)[None])


def _failure(descent: Descent, weights: Tensor, probe: Probe) -> str | None:
    try:
        with warnings.catch_warnings():
            # PyTorch's sign that vmap is looping inside an operator.
            warnings.filterwarnings("error", "There is a performance drop")
            _try(descent, weights, probe)
    except Exception as error:  # The user's own code can raise anything.
        return str(error).partition("\n")[0]
    return None


def _bytes_per_sample(loop: LoopDescent, weights: Tensor, probe: Probe) -> int:
    """What autograd keeps for the backward pass, apart from the weights."""
    own = {tensor.untyped_storage().data_ptr() for tensor in (weights, *loop.model.parameters(), *loop.model.buffers())}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and (address := tensor.untyped_storage().data_ptr()) not in own:
            saved[address] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        try:
            _try(loop, weights, probe)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(f"the model fails in a training step: {excerpt(error)}") from error
    return sum(saved.values()) // len(probe[0])

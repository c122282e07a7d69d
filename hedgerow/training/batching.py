"""Choosing how a cohort is trained. The choice never depends on a timing, so that a rerun makes the same one."""

import warnings
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.devices import free_memory, to_device
from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.layout import Layout
from hedgerow.common.memory import is_out_of_memory
from hedgerow.common.modules import copy_to_train
from hedgerow.common.randomness import globals_seeded, torch_seeded
from hedgerow.experiment.config import Training
from hedgerow.models.objectives import Objective
from hedgerow.models.state import watched_keys
from hedgerow.tasks import Samples

from .chain import Link, chain_of
from .convolutions import HAS_BLOCKS, Convolutions, block_sequences
from .dense import DenseDescent
from .descent import FEWEST_FOR_VMAP, Descent, LoopDescent, VmapDescent, is_counter
from .onednn import USE_ONEDNN, convolve_tokens
from .optimisers import is_plain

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
    settings: Training,
    model: nn.Module,
    layout: Layout,
    objective: Objective,
    probe: Probe,
    batch_sizes: tuple[int, int],
) -> Batching:
    """`batch_sizes` are the smallest and the largest that it will be given."""
    choice, sample, weights = settings.batching, probe[0], layout.flatten(model.state_dict())
    parts = model, layout, objective, watched_keys(model, layout, sample)
    loop = LoopDescent(*parts)
    client_bytes = 4 * layout.size + _bytes_per_sample(loop, weights, probe) * batch_sizes[1]
    if client_bytes > (free := free_memory(sample.device)):
        raise InputError(
            f"a batch of {batch_sizes[1]:,} needs {client_bytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free"
        )
    _note_habits(loop, weights, probe)
    budget = _CPU_CHUNK_BYTES
    if sample.is_cuda:
        budget = int(_GPU_CHUNK_SHARE * torch.cuda.get_device_properties(sample.device).total_memory)
    chunk, sizes = max(budget // client_bytes, 1), {*batch_sizes, 3}
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    chain = choice in ("auto", "sparse") and not convolves and chain_of(loop.model, sample[0], sizes)
    dense = DenseDescent.of(chain, sample[0], layout, objective, loop.others.initial) if chain else None
    if dense and _agrees(dense, loop, weights, probe):
        # It has little overhead to spread, so on a CPU smaller chunks win.
        return Batching(dense, chunk if sample.is_cuda else max(chunk // 3, 1))
    # On a CPU, vmap only saves overhead, so it pays for small models alone; batched convolutions are slower.
    pays = sample.is_cuda or (chunk >= 64 and not convolves and not 0 < settings.clients <= FEWEST_FOR_VMAP)
    if choice == "vmap" or (choice == "auto" and pays):
        batched = VmapDescent(*parts)
        if (failure := _obstacle_to_vmap(loop) or _failure(batched, weights, probe)) is None:
            batched.loop = loop if choice == "auto" and sample.is_cpu else None
            return Batching(batched, chunk)
        if choice == "vmap":
            raise InputError(f"this model cannot be batched with vmap ({failure}); set batching = auto")
    if choice == "auto" and convolves and sample.is_cpu:
        for blocked in (True, False) if HAS_BLOCKS and settings.precision == "float32" else (False,):
            faster = LoopDescent(*parts)
            faster.draws, faster.writes_weights = loop.draws, loop.writes_weights
            _arrange_convolutions(faster, chain_of(faster.model, sample[0], sizes), blocked)
            if _agrees(faster, loop, weights, probe):
                return Batching(faster, 1)
    return Batching(loop, 1)


def _arrange_convolutions(loop: LoopDescent, chain: list[Link] | None, blocked: bool) -> None:
    if not (chain and blocked):
        loop.model.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
    if chain:
        loop.forward = Convolutions(chain, blocked)
        return
    if blocked:
        block_sequences(loop.model)
    if USE_ONEDNN:
        convolve_tokens(loop.model)


def unmet_by_sparse(settings: Training, descent: Descent, samples: Samples) -> list[str]:
    """What sparse steps need and lack."""
    if not (isinstance(descent, DenseDescent) and descent.plain_layers):
        return ["a perceptron of Linear, ReLU and Dropout layers, with the built-in loss and no class_weights"]
    needs = {
        "device = cpu": samples.labels.is_cpu,
        "precision = float32": settings.precision == "float32",
        "optimiser = sgd, without momentum": is_plain(settings.optimiser),
        "weight_decay = 0": not settings.weight_decay,
        "gradient_limit = 0": not settings.gradient_limit,
        "Numba, which is not installed": find_spec("numba"),
    }
    return [need for need, met in needs.items() if not met]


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


def _try(descent: Descent, weights: Tensor, probe: Probe) -> Tensor:
    out = torch.empty_like(weights)
    with torch.no_grad():
        descent(weights, probe[0][None], probe[1][None], [np.random.default_rng(0)], out[None])
    return out


def _note_habits(loop: LoopDescent, weights: Tensor, probe: Probe) -> None:
    """From a loop that has taken a step."""
    renormalises = any(getattr(module, "max_norm", None) for module in loop.model.modules())
    loop.writes_weights = renormalises or not loop.holds(weights)
    with globals_seeded(np.random.default_rng(0), weights.device) as has_drawn, torch.no_grad():
        loop.loss(loop.model(probe[0].clone()), probe[1])
        loop.draws = has_drawn()


def _agrees(faster: Descent, loop: LoopDescent, weights: Tensor, probe: Probe) -> bool:
    """Whether it runs, and finds the plain loop's gradient on a batch of noise."""
    inputs, targets = (torch.cat([side] * 4) for side in probe)
    if inputs.dtype == torch.float32:
        inputs += to_device(np.random.default_rng(0).random(inputs.shape, np.float32) / 2, inputs.device)
    try:
        found, expected = (_try(descent, weights, (inputs.clone(), targets)) for descent in (faster, loop))
    except Exception:  # The user's own code can raise anything.
        return False
    # Rounding can tip a ReLU or a maximum over.
    return bool((found - expected).norm() <= 0.02 * expected.norm() or not expected.norm().isfinite())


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

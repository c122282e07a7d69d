"""Refusing a run that cannot fit in memory, before it trains. benchmarks/bench_peaks.py checks these counts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hedgerow.algorithms import Algorithm
from hedgerow.attacks import InformedAttack
from hedgerow.common.devices import free_memory
from hedgerow.common.errors import InputError
from hedgerow.common.randomness import Purpose, stream, torch_seeded
from hedgerow.experiment.plan import Plan
from hedgerow.models.building import probe
from hedgerow.numerics.columns import COMPILE_FROM
from hedgerow.training.tuning import SPARSE_BYTES

_MB = 10**6
# Numba, and the chunks in which a cohort is trained.
_WORKING_BYTES = 150 * _MB
# What a client process adds to the libraries that it shares with the others.
_PROCESS_BYTES = 100 * _MB
# Images that are read only after this check, with the copy made as they are decoded.
_UNREAD_BYTES = {"mnist": 110 * _MB, "cifar10": 370 * _MB, "cifar100": 370 * _MB}
_EVALUATION_BATCH = 250


class Needs(NamedTuple):
    computing: int
    """Bytes on the run's device."""
    exchanging: int
    """Bytes on the host, whatever the device: messages, checkpoints and client processes."""


def check_memory(plan: Plan, algorithm: Algorithm, processes: int = 0) -> None:
    """`processes` counts the clients that are about to be started on this machine."""
    needs, host = bytes_needed(plan, algorithm, processes), torch.device("cpu")
    shared = plan.device == host or torch.cuda.get_device_properties(plan.device).is_integrated
    for device, needed in [(plan.device, sum(needs))] if shared else zip((plan.device, host), needs, strict=True):
        if needed > (free := free_memory(device)):
            clients = plan.config.clients if _kept_rows(plan) else _rows(plan, algorithm)
            raise InputError(
                f"{clients:,} clients with {plan.layout.size:,} parameters need about {needed / 1e9:.1f} GB, "
                f"and {device} has {free / 1e9:.1f} GB free" + "; the local engine needs no processes" * bool(processes)
            )


def bytes_needed(plan: Plan, algorithm: Algorithm, processes: int = 0) -> Needs:
    """The most that the run will take beyond what it holds already."""
    config, rows, kept = plan.config, _rows(plan, algorithm), _kept_rows(plan)
    vector, constants = 4 * plan.layout.size, sum(tensor.nbytes for tensor in plan.state.constants.values())
    # The weights, gradients and aggregate, copies of the model, and the layers' outputs.
    training = 12 * vector + constants + _activation_bytes(plan)
    # An optimiser's two running averages.
    training += 2 * vector * (config.optimiser != "sgd")
    data = _data_bytes(plan)
    if plan.device.type == "cpu" and not any(isinstance(module, nn.Conv2d) for module in plan.model.modules()):
        # Sparse steps keep the nonzero inputs, which exist twice while they are gathered.
        data += 2 * min(data, SPARSE_BYTES) * (config.engine == "local" and not algorithm.sends_gradients)
    # What is kept for each client exists twice while it is replaced. Twelve float64 tables bound the distances.
    computing = training + data + vector * (_matrices(plan) * rows + 2 * kept)
    computing += 96 * rows**2 * plan.rule.compares_pairs + _working_bytes(plan, rows * plan.layout.size)
    # A checkpoint is copied to the host, serialised, and copied again as bytes.
    exchanging = 3 * (vector * (kept + 2) + constants)
    if plan.keeps_evidence:
        evidence = min(vector * (config.clients + 1), int(config.evidence_megabytes * 1e6))
        computing, exchanging = computing + evidence, exchanging + 3 * evidence
    if config.engine != "local":
        # Requests and replies are each held as arrays, as records and in gRPC's buffers.
        messages = 6 * vector * (1 + _memory_rows(plan) + algorithm.broadcasts)
        exchanging += rows * (messages + 2 * constants * plan.deployed)
        exchanging += processes * (_PROCESS_BYTES + 2 * messages + constants)
        computing += processes * training
    return Needs(computing, exchanging)


def _rows(plan: Plan, algorithm: Algorithm) -> int:
    return plan.config.per_round if algorithm.aggregates else 1


def _memory_rows(plan: Plan) -> int:
    return -(-plan.stages.memory_size // plan.layout.size)


def _kept_rows(plan: Plan) -> int:
    """A rule, an algorithm or a stage may keep a row for every client that it meets."""
    met = min(plan.config.clients, plan.config.per_round * plan.config.rounds)
    # A late client has its stand-in, and the model and the centre of the round that asked it.
    late = 3 * round(met * (1 - plan.config.wait_for))
    return met * (plan.rule.rows_per_client + _memory_rows(plan)) + late


def _matrices(plan: Plan) -> int:
    """How many copies of a round's updates exist at once."""
    links = len(plan.rule.parts) - 1 + hasattr(plan.rule.parts[-1], "prepare")
    # One copy drops unusable rows, one puts attackers in their places, and each pre-aggregator makes one.
    aggregating = 1 + (bool(plan.attackers) and plan.config.placement != "first") + links
    # An informed attack works on copies of the honest rows, and may try the rule on them.
    # A round that closes early holds each answer apart, and stacks them for their centre.
    racing = 2 * (plan.config.wait_for < 1)
    return 1 + racing + max(aggregating, (3 + links) * isinstance(plan.attack, InformedAttack))


def _working_bytes(plan: Plan, values: int) -> int:
    # A GPU takes blocks of columns into float64, or sorts them with an index for each value.
    return 24 * min(values, 2**24) if plan.device.type == "cuda" else _WORKING_BYTES * (values >= COMPILE_FROM)


def _data_bytes(plan: Plan) -> int:
    dataset = plan.dataset
    # Natural clients index their samples in place, unless those go to a GPU. A partition copies its own.
    if hasattr(type(dataset), "everything") and not (plan.config.natural and plan.device.type == "cpu"):
        return sum(side.nbytes for side in getattr(dataset, "everything", ()))
    return _UNREAD_BYTES.get(dataset.name, 0)


def _activation_bytes(plan: Plan) -> int:
    """Training keeps every layer's output, and its gradient. Evaluation keeps a few, for a larger batch."""
    sizes = [0]

    def note(module: Any, inputs: Any, output: Any) -> None:
        parts = output if isinstance(output, tuple) else [output]
        sizes.append(sum(part.nbytes for part in parts if isinstance(part, Tensor)) // 2)

    layers = [m for m in plan.model.modules() if not any(m.children()) and not isinstance(m, torch.jit.ScriptModule)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        with torch_seeded(stream(0, Purpose.MODEL), plan.device):
            probe(plan.model, plan.dataset.batch(plan.dataset.blank(2).to(plan.device))[0])
    finally:
        for hook in hooks:
            hook.remove()
    return max(2 * sum(sizes) * min(plan.config.batch_size, _EVALUATION_BATCH), 4 * max(sizes) * _EVALUATION_BATCH)

"""Random streams keyed by seed, purpose, client and round, so that order and process never matter."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from .attributes import fingerprint, plugin_classes

if TYPE_CHECKING:
    import torch

WORD = 2**32


class Purpose(IntEnum):
    """These numbers are part of every stored result: add to them, never change them."""

    PARTITION = 1
    MODEL = 2
    SHUFFLE = 3
    TRAINING = 4
    ATTACK = 5
    ATTACKERS = 6
    SAMPLING = 7
    RULE = 8
    ROOT_DATA = 9
    VALIDATION = 20
    PLUGIN_RULE = 30
    PLUGIN_TRAINING = 31
    PLUGIN_SERVER = 32
    PLUGIN_ATTACK = 33
    STAGE = 40
    SPEED = 47


def stream(seed: int, purpose: Purpose, client: int = 0, index: int = 0) -> np.random.Generator:
    """A server's secret seed is longer than a run's, and its further words come last."""
    further = [(seed >> bit) % WORD for bit in range(32, int(seed).bit_length(), 32)]
    return np.random.default_rng(np.array((int(seed) % WORD, purpose, client, index, *further), np.uint32))


@contextmanager
def torch_seeded(source: np.random.Generator, device: "torch.device | None") -> Iterator[None]:
    """Key PyTorch's global generator, for code that we do not control, and put it back afterwards."""
    import torch  # Not before it is needed, since a report draws from `stream` too.

    seed, gpus = int(source.integers(2**63)), _gpus(device)
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def globals_seeded(source: np.random.Generator, device: "torch.device | None" = None) -> Iterator[Callable[[], bool]]:
    """As `torch_seeded`, with NumPy's and Python's generators too. It yields a test of whether any was drawn from."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        random.seed(source.bytes(16))
        np.random.seed(source.integers(WORD, size=4))
        with torch_seeded(source, device):
            first = _positions(device)
            yield lambda: _positions(device) != first
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def plugin_draws(
    plugin: object, seed: int, purpose: Purpose, client: int = 0, index: int = 0, device: "torch.device | None" = None
) -> AbstractContextManager[object]:
    """Key the global generators if this is a plugin. Hedgerow's own components never use them, and pay nothing."""
    if not plugin_classes(type(plugin)):
        return nullcontext()
    return globals_seeded(stream(seed, purpose, client, index), device)


def _gpus(device: "torch.device | None") -> "list[torch.device]":
    return [device] if device and device.type == "cuda" else []


def _positions(device: "torch.device | None") -> object:
    import torch

    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus(device))]
    return random.getstate(), fingerprint([np.random.get_state(legacy=False), states])

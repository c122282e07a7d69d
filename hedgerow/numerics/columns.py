"""How a pass over the update matrix is cut into ranges of columns, and whether it runs compiled."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from typing import TypeVar

import torch
from torch import Tensor

from hedgerow.common.errors import InputError

T = TypeVar("T")

LIMIT = torch.finfo(torch.float32).max
# Below this many values, loading the compiler costs more than it saves.
COMPILE_FROM = 500_000
# Fixed, so that sums do not depend on the number of threads.
_RANGES = 8


def not_finite() -> InputError:
    return InputError("updates must be finite, but they hold NaN, infinity or values far beyond float32's range")


def require_finite(rows: Tensor) -> None:
    # A sum is the cheapest full pass, but it also overflows on huge finite values.
    if not (rows.sum().isfinite() or rows.isfinite().all()):
        raise not_finite()


def runs_compiled(rows: Tensor) -> bool:
    return rows.device.type == "cpu" and rows.numel() >= COMPILE_FROM and _has_compiler()


def load_compiler(values: int) -> None:
    """Take the compiler's time and memory now, if a matrix of this many values is going to need it."""
    if values >= COMPILE_FROM and _has_compiler():
        from . import kernels

        kernels.squares(torch.zeros(1, 1).numpy(), None, 0, 1)


@cache
def _has_compiler() -> bool:
    return find_spec("numba") is not None


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def over_ranges(kernel: Callable[[int, int], T], columns: int) -> list[T]:
    """Run `kernel(start, stop)` over all columns, on as many threads as PyTorch uses."""
    edges = [columns * part // _RANGES for part in range(_RANGES + 1)]
    threads = min(torch.get_num_threads(), _RANGES)
    return list((map if threads == 1 else _pool(threads).map)(kernel, edges[:-1], edges[1:]))


def blocks(rows: Tensor) -> Iterator[slice]:
    """Ranges of columns small enough that a float64 or sorted copy of one costs little memory."""
    values = 2**24 if rows.is_cuda else 2**17
    width = max(values // len(rows), 1024)
    return (slice(start, start + width) for start in range(0, rows.shape[1], width))

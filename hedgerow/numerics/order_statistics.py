"""Means of the middle values of each coordinate, behind Median, TrimmedMean, MeaMed and Bulyan."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from .columns import blocks, not_finite, over_ranges, require_finite, runs_compiled

_TRUST_COLUMNS = 1024


def middle_mean(rows: Tensor, trim: int) -> Tensor:
    """In each column, drop the `trim` largest and the `trim` smallest values and average the rest."""
    if runs_compiled(rows):
        from . import kernels

        return _by_network(kernels.trimmed_mean, rows, trim)
    result, finite = rows.new_empty(rows.shape[1]), rows.new_ones((), dtype=torch.bool)
    for columns in blocks(rows):
        ordered = _sorted(rows[:, columns])
        finite &= (ordered[0].isfinite() & ordered[-1].isfinite()).all()
        result[columns] = ordered[trim : len(rows) - trim].mean(dim=0, dtype=torch.float64)
    if not finite:
        raise not_finite()
    return result


def _by_network(kernel: Callable[..., bool], rows: Tensor, count: int) -> Tensor:
    result = rows.new_empty(rows.shape[1])
    arguments = rows.contiguous().numpy(), sorting_network(len(rows)), count, result.numpy()
    if not all(over_ranges(partial(kernel, *arguments), len(result))):
        raise not_finite()
    return result


def middle_share(rows: Tensor, trim: int) -> np.ndarray:
    """Each row's share of the values that `middle_mean` keeps, over evenly spaced columns. Equal values share alike."""
    sample = _sample(rows)
    return _shares(sample, np.sort(sample, axis=0)[trim : len(rows) - trim])


def mean_near_median(rows: Tensor, count: int) -> Tensor:
    """In each column, the mean of the `count` values nearest to the median. Of two equally near, the lower counts."""
    if runs_compiled(rows):
        from . import kernels

        return _by_network(kernels.near_median, rows, count)
    require_finite(rows)
    result = rows.new_empty(rows.shape[1])
    for columns in blocks(rows):
        result[columns] = _near_median(rows[:, columns], count).mean(dim=0, dtype=torch.float64)
    return result


def share_near_median(rows: Tensor, count: int) -> np.ndarray:
    sample = _sample(rows)
    return _shares(sample, _near_median(torch.from_numpy(sample), count).numpy())


def _near_median(block: Tensor, count: int) -> Tensor:
    ordered, n = _sorted(block), len(block)
    twice_median = ordered[(n - 1) // 2].double() + ordered[n // 2]
    # They are neighbours in order. The window moves up while its lowest value is further off than the next above it.
    start = (ordered[: n - count].double() + ordered[count:] < twice_median).sum(dim=0)
    return ordered.gather(0, start + torch.arange(count, device=block.device)[:, None])


def _sorted(block: Tensor) -> Tensor:
    # NumPy's vectorised sort is several times faster than PyTorch's on a CPU.
    return block.sort(dim=0).values if block.is_cuda else torch.from_numpy(np.sort(block.numpy(), axis=0))


def _sample(rows: Tensor) -> np.ndarray:
    return rows[:, :: -(-rows.shape[1] // _TRUST_COLUMNS)].contiguous().cpu().numpy()


def _shares(sample: np.ndarray, kept: np.ndarray) -> np.ndarray:
    share = ((sample > kept[0]) & (sample < kept[-1])).sum(axis=1, dtype=np.float64)
    for edge, counts in ((kept[0], True), (kept[-1], kept[-1] > kept[0])):
        tied = sample == edge
        share += tied @ (counts * (kept == edge).sum(axis=0) / tied.sum(axis=0))
    return share / share.sum()


@cache
def sorting_network(n: int) -> np.ndarray:
    """Batcher's merge exchange: pairs (low, high) whose compare-and-swaps, in order, sort any n values."""
    pairs: list[tuple[int, int]] = []
    top = 1 << max((n - 1).bit_length() - 1, 0)
    bit = top
    while bit:
        stages = [(bit, 0)] + [((top >> shift) - bit, bit) for shift in range((top // bit).bit_length() - 1)]
        for gap, phase in stages:
            pairs += [(low, low + gap) for low in range(n - gap) if low & bit == phase]
        bit >>= 1
    return np.array(pairs, dtype=np.uint32).reshape(-1, 2)

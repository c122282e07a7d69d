"""The CCT's max pooling in compiled loops, with the same values and gradients as PyTorch's.

PyTorch's CPU kernels keep an eight-byte index for each output and zero the whole gradient before they fill it. These
keep one byte, and finish each image while it is in the cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import overload
from torch import Tensor, nn

SIDE, STRIDE, PADDING = 3, 2, 1

_compiled = njit(cache=True, nogil=True, error_model="numpy")


class CompiledMaxPool(nn.Module):
    """`nn.MaxPool2d(SIDE, STRIDE, PADDING)` for a batch of float32 or bfloat16 images on a CPU."""

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        """Only the plain layer, whose attributes include its hooks."""
        return type(layer) is nn.MaxPool2d and vars(layer) == vars(nn.MaxPool2d(SIDE, STRIDE, PADDING))

    def forward(self, images: Tensor) -> Tensor:
        return _MaxPool.apply(images)  # pyright: ignore[reportReturnType]


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        count, channels, *sides = ctx.shape = images.shape
        rows, columns = ((side + 2 * PADDING - SIDE) // STRIDE + 1 for side in sides)
        pooled = _empty((count, channels, rows, columns), images.dtype)
        ctx.winners = np.empty((count, rows, columns, channels), np.uint8)
        _pool(_array(images), _array(pooled), ctx.winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        spread = _empty(ctx.shape, gradients[0].dtype)
        _spread(_array(gradients[0]), ctx.winners, _array(spread))
        return spread


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


def _array(images: Tensor) -> np.ndarray:
    """Channels last. NumPy has no bfloat16, so those values travel as their bits."""
    pixels = images.detach().permute(0, 2, 3, 1).contiguous()
    return (pixels.view(torch.uint16) if pixels.dtype == torch.bfloat16 else pixels).numpy()


def _read(stored: Any) -> Any:
    """The float32 that a value of such an array stands for."""


def _stored(value: Any, like: Any) -> Any:
    """The reverse, rounded to the nearest and to even on a tie."""


@overload(_read, strict=False)
def _read_by_type(stored: Any) -> Callable[..., Any]:
    if stored == types.uint16:
        return lambda stored: np.uint32(np.uint32(stored) << 16).view(np.float32)
    return lambda stored: stored


@overload(_stored, strict=False)
def _stored_by_type(value: Any, like: Any) -> Callable[..., Any]:
    def rounded(value: Any, like: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        return np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    return rounded if like == types.uint16 else lambda value, like: value


@_compiled
def _pool(images: np.ndarray, pooled: np.ndarray, winners: np.ndarray) -> None:
    """A winner is a place in its window, counted row by row."""
    count, height, width, channels = images.shape
    for image, row, column in np.ndindex(count, pooled.shape[1], pooled.shape[2]):
        top, left = row * STRIDE - PADDING, column * STRIDE - PADDING
        for k in range(channels):
            best, winner = images[image, max(top, 0), max(left, 0), k], np.uint8(-min(top, 0) * SIDE - min(left, 0))
            for place in range(SIDE**2):
                # A place in the padding repeats its neighbour, so that every window is as long and the loop unrolls.
                y, x = max(min(top + place // SIDE, height - 1), 0), max(min(left + place % SIDE, width - 1), 0)
                value = images[image, y, x, k]
                if (_read(value) > _read(best)) | np.isnan(_read(value)):
                    best, winner = value, np.uint8((y - top) * SIDE + x - left)
            pooled[image, row, column, k], winners[image, row, column, k] = best, winner


@_compiled
def _spread(gradient: np.ndarray, winners: np.ndarray, spread: np.ndarray) -> None:
    count, _, width, channels = spread.shape
    offsets = np.array([(place // SIDE * width + place % SIDE) * channels for place in range(SIDE**2)])
    for image in range(count):
        target = spread[image].reshape(-1)
        target[:] = 0
        for row, column in np.ndindex(gradient.shape[1], gradient.shape[2]):
            corner = ((row * STRIDE - PADDING) * width + column * STRIDE - PADDING) * channels
            own, winner = gradient[image, row, column], winners[image, row, column]
            for k in range(channels):
                index = np.uint64(corner + offsets[winner[k]] + k)
                target[index] = _stored(_read(target[index]) + _read(own[k]), own[k])

"""Passes over updates whose small values count as zero. No sparse copy of the matrix is made."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from .columns import blocks, over_ranges, runs_compiled


def magnitude_floors(rows: Tensor, dropped: int) -> Tensor:
    """The least magnitude that is left in each row once its `dropped` smallest are gone."""
    if rows.is_cuda:
        return torch.stack([row.abs().kthvalue(dropped + 1).values for row in rows])
    matrix = rows.numpy()

    def select(start: int, stop: int) -> np.ndarray:
        floors, magnitudes = np.zeros(stop - start, matrix.dtype), np.empty_like(matrix[0])
        # As integers, magnitudes keep their order.
        keys = magnitudes.view(f"u{matrix.itemsize}")
        for place, row in enumerate(matrix[start:stop]):
            np.abs(row, out=magnitudes)
            if (rank := dropped - np.count_nonzero(keys == 0)) >= 0:
                # NumPy's vectorised selection stalls on the many zeros of a gradient, so they wrap round to the top.
                keys -= 1
                keys.partition(rank)
                keys[rank] += 1
                floors[place] = magnitudes[rank]
        return floors

    return torch.from_numpy(np.concatenate(over_ranges(select, len(rows))))


def sparse_statistics(rows: Tensor, floors: Tensor, layer: slice) -> Tensor:
    """Each row's sum of squares, and its counts of positive and of negative values, in these columns."""
    part = rows[:, layer]
    if runs_compiled(rows):
        from . import sparse_kernels

        kernel = partial(sparse_kernels.statistics, rows.contiguous().numpy(), floors.numpy(), layer.start)
        return torch.from_numpy(np.sum(over_ranges(kernel, part.shape[1]), axis=0))
    totals = rows.new_zeros((3, len(rows)), dtype=torch.float64)
    for columns in blocks(part):
        block = _sparse(part[:, columns], floors)
        totals += torch.stack([block.square().sum(dim=1), (block > 0).sum(dim=1), (block < 0).sum(dim=1)])
    return totals


def sparse_combination(rows: Tensor, floors: Tensor, layer: slice, coefficients: Tensor, out: Tensor) -> None:
    """Write the sum of coefficients[k] * row k to these columns of `out`."""
    part, target = rows[:, layer], out[layer]
    if runs_compiled(rows):
        from . import sparse_kernels

        arguments = rows.contiguous().numpy(), floors.numpy(), layer.start, coefficients.numpy(), target.numpy()
        over_ranges(partial(sparse_kernels.combine, *arguments), len(target))
    else:
        for columns in blocks(part):
            target[columns] = coefficients @ _sparse(part[:, columns], floors)


def _sparse(block: Tensor, floors: Tensor) -> Tensor:
    return (block * block.abs().ge_(floors[:, None])).double()

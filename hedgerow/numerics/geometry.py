"""Inner products and linear combinations of updates, accumulated in float64.

Most rules return a combination of the rows whose coefficients depend on inner products alone, so they read the matrix
twice and do the rest on n x n numbers. In float64 no product of float32 values overflows, underflows or rounds.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from .columns import LIMIT, blocks, not_finite, over_ranges, runs_compiled

# Recentre when the spread is this small a part of the length: half of float64's digits would cancel.
_CANCELLATION = 1e-8
# With this many rows, a block of columns outgrows the cache, and BLAS's own blocking beats our loops.
_BLAS_FROM_ROWS = 400


def gram(rows: Tensor, origin: Tensor | None = None) -> np.ndarray:
    """G[i, j] = <row i - origin, row j - origin>."""
    if runs_compiled(rows) and len(rows) >= _BLAS_FROM_ROWS:
        products = _blocked_gram(rows, origin)
    elif runs_compiled(rows):
        from . import kernels

        matrix = rows.contiguous().numpy()
        centre = np.zeros_like(matrix[0]) if origin is None else origin.contiguous().numpy()
        parts = over_ranges(lambda start, stop: kernels.gram(matrix, centre, start, stop), rows.shape[1])
        products = functools.reduce(np.add, parts)
    else:
        total = rows.new_zeros((len(rows), len(rows)), dtype=torch.float64)
        for block in _offsets(rows, origin):
            total.addmm_(block, block.T)
        products = total.cpu().numpy()
    if not np.isfinite(products.diagonal()).all():
        raise not_finite()
    return np.tril(products) + np.tril(products, -1).T


def _offsets(rows: Tensor, origin: Tensor | None) -> Iterator[Tensor]:
    for columns in blocks(rows):
        block = rows[:, columns].double()
        yield block if origin is None else block - origin[columns]


def _blocked_gram(rows: Tensor, origin: Tensor | None) -> np.ndarray:
    """The lower triangle, by BLAS's symmetric update, which does half the work of PyTorch's general product."""
    from scipy.linalg.blas import dsyrk  # pyright: ignore[reportAttributeAccessIssue]
    from threadpoolctl import threadpool_limits

    total = np.zeros((len(rows), len(rows)), order="F")
    with threadpool_limits(torch.get_num_threads(), "blas"):
        for block in _offsets(rows, origin):
            total = dsyrk(1.0, block.numpy().T, 1.0, total, trans=True, lower=True, overwrite_c=True)
    return total


def central_gram(rows: Tensor) -> np.ndarray:
    """A Gram matrix about a point among the majority, so that distances between nearly equal rows keep their digits."""
    products = gram(rows)
    for _ in range(3):
        majority_radius = np.partition(squared_distances(products), len(rows) // 2, axis=1)[:, len(rows) // 2]
        # Rounding makes far rows look close to each other, so each radius carries its error.
        centre = int(np.argmin(majority_radius + 1e-14 * products.diagonal()))
        if majority_radius[centre] >= _CANCELLATION * products[centre, centre]:
            break
        products = gram(rows, rows[centre])
    return products


def norms_and_products(rows: Tensor, vector: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each row's length, and its inner product with a float64 vector, in one pass."""
    if runs_compiled(rows):
        from . import kernels

        matrix, along = rows.contiguous().numpy(), vector.numpy()
        totals = sum(over_ranges(functools.partial(kernels.squares_and_products, matrix, along), len(along)))
    else:
        pieces = ((rows[:, columns].double(), vector[columns]) for columns in blocks(rows))
        parts = [torch.stack([block.square().sum(dim=1), block @ along]) for block, along in pieces]
        totals = torch.stack(parts).sum(dim=0).cpu()
    squares, products = np.asarray(totals)
    return _roots(squares), products


def row_norms(rows: Tensor) -> np.ndarray:
    if runs_compiled(rows):
        return _compiled_norms(rows, None)
    return _roots(torch.stack([block.square().sum(dim=1) for block in _offsets(rows, None)]).sum(dim=0).cpu().numpy())


def clip_rows(rows: Tensor, radius: float | Callable[[np.ndarray], float]) -> Tensor:
    """A copy in which no row is longer than `radius`, which may be a function of the rows' lengths."""
    if not runs_compiled(rows):
        result, lengths = rows.clone(), row_norms(rows)
    elif callable(radius):
        result = rows.new_empty(rows.shape)
        lengths = _compiled_norms(rows, result.numpy())
    else:
        from . import kernels

        matrix, result = rows.contiguous().numpy(), rows.new_empty(rows.shape)
        if not all(over_ranges(functools.partial(kernels.clip, matrix, radius, result.numpy()), len(rows))):
            raise not_finite()
        return result
    factors = clipping_factors(lengths, radius(lengths) if callable(radius) else radius)
    for row in np.flatnonzero(factors < 1).tolist():
        if (factor := float(factors[row])) >= 1e-30:
            result[row].mul_(factor)
        else:
            # This factor would lose digits in float32.
            result[row] = result[row].double() * factor
    return result


def _compiled_norms(rows: Tensor, copy: np.ndarray | None) -> np.ndarray:
    from . import kernels

    parts = over_ranges(functools.partial(kernels.squares, rows.contiguous().numpy(), copy), rows.shape[1])
    return _roots(np.sum(parts, axis=0))


def _roots(squares: np.ndarray) -> np.ndarray:
    if not np.isfinite(squares).all():
        raise not_finite()
    return np.sqrt(squares)


def squared_distances(products: np.ndarray) -> np.ndarray:
    squares = products.diagonal()
    return np.maximum(squares[:, None] + squares[None, :] - 2 * products, 0)


def distances_to(products: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """How far each row is from the combination of rows with these coefficients."""
    projections = products @ coefficients
    return np.sqrt(np.maximum(products.diagonal() - 2 * projections + coefficients @ projections, 0))


def norms(products: np.ndarray) -> np.ndarray:
    return np.sqrt(products.diagonal())


def cosines(products: np.ndarray) -> np.ndarray:
    """A zero row has no direction: it counts as opposite to all others, and equal to other zero rows."""
    lengths = norms(products)
    zero = lengths == 0
    lengths = np.where(zero, 1, lengths)
    similarity = (products / np.outer(lengths, lengths)).clip(-1, 1)
    similarity[zero, :] = similarity[:, zero] = -1
    similarity[np.ix_(zero, zero)] = 1
    return similarity


def top_direction(products: np.ndarray, shares: np.ndarray) -> tuple[float, np.ndarray]:
    """The largest variance of the weighted rows, and a multiple of their offsets from the mean in its direction."""
    to_mean, roots = products @ shares, np.sqrt(shares)
    centred = products - to_mean[:, None] - to_mean + shares @ to_mean
    variances, vectors = np.linalg.eigh(centred * np.outer(roots, roots))
    return float(variances[-1]), centred @ (roots * vectors[:, -1])


def clipping_factors(lengths: np.ndarray, radius: float) -> np.ndarray:
    """min(1, radius / length)."""
    return np.divide(radius, lengths, out=np.ones_like(lengths), where=lengths > radius)


def quotient(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, and 0 where bottom is 0."""
    return top / np.where(bottom == 0, np.inf, bottom)


def mix(rows: Tensor, shares: np.ndarray) -> Tensor:
    """shares @ rows, where each row of shares sums to one. It accumulates in the rows' own type."""
    # Rounding can carry a mean of values at the limit past it, so both ways clamp.
    factors, result = torch.from_numpy(shares).to(rows), rows.new_empty(len(shares), rows.shape[1])
    if runs_compiled(rows) and len(rows) < _BLAS_FROM_ROWS:
        from . import kernels

        matrix, out = rows.contiguous().numpy(), result.numpy()
        over_ranges(functools.partial(kernels.mix, matrix, factors.numpy(), out.dtype.type(LIMIT), out), rows.shape[1])
    else:
        for columns in blocks(rows):
            torch.clamp(factors @ rows[:, columns], -LIMIT, LIMIT, out=result[:, columns])
    return result


def combine(rows: Tensor, coefficients: np.ndarray) -> Tensor:
    """The sum of coefficients[k] * row k."""
    result = rows.new_empty(rows.shape[1])
    if runs_compiled(rows):
        from . import kernels

        matrix, out = rows.contiguous().numpy(), result.numpy()
        over_ranges(lambda start, stop: kernels.combine(matrix, coefficients, out, start, stop), len(out))
    else:
        factors = torch.from_numpy(coefficients).to(rows.device)
        for columns in blocks(rows):
            result[columns] = factors @ rows[:, columns].double()
    return result

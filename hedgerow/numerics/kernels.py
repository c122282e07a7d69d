"""Compiled CPU loops over a range of columns of the update matrix. Numba caches them on disk."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit
from numba.extending import intrinsic

GRAM_BLOCK = 1024
SORT_BLOCK = 256
_COMBINE_BLOCK = 16384
_MIX_BLOCK = 4096
_Four = tuple[float, float, float, float]

# Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning.
_compiled = njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
_compiled_in_order = njit(cache=True, nogil=True, fastmath={"contract"})


@_compiled
def _scratch(rows: int, columns: int, dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load or store straddles two."""
    memory = np.zeros(rows * columns + 16, dtype)
    skip = (64 - np.int64(memory.ctypes.data) % 64) % 64 // memory.itemsize
    return memory[skip : skip + rows * columns].reshape(rows, columns)


@_compiled
def gram(rows: np.ndarray, origin: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Float64 inner products of the rows less `origin`. Only the lower triangle is complete."""
    n = len(rows)
    padded = (n + 3) // 4 * 4
    total = np.zeros((padded, padded))
    # The odd stride keeps the rows from sharing cache sets.
    block = _scratch(padded, GRAM_BLOCK + 8, total.dtype)
    for first in range(start, stop, GRAM_BLOCK):
        width = min(GRAM_BLOCK, stop - first)
        centre = origin[first : first + width]
        for i in range(0, padded, 4):
            x0, x1, x2, x3 = _four_rows(rows, i, first)
            b0, b1, b2, b3 = block[i], block[i + 1], block[i + 2], block[i + 3]
            for k in range(width):
                c = np.float64(centre[k])
                b0[k], b1[k], b2[k], b3[k] = x0[k] - c, x1[k] - c, x2[k] - c, x3[k] - c
        # A 4 x 4 tile of sums stays in registers: 16 multiplications for 8 loads.
        for i in range(0, padded, 4):
            a0, a1, a2, a3 = block[i], block[i + 1], block[i + 2], block[i + 3]
            for j in range(0, i + 1, 4):
                b0, b1, b2, b3 = block[j], block[j + 1], block[j + 2], block[j + 3]
                s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = s20 = s21 = s22 = s23 = s30 = s31 = s32 = s33 = 0.0
                for k in range(width):
                    s00, s01, s02, s03 = _add_products(s00, s01, s02, s03, a0[k], b0[k], b1[k], b2[k], b3[k])
                    s10, s11, s12, s13 = _add_products(s10, s11, s12, s13, a1[k], b0[k], b1[k], b2[k], b3[k])
                    s20, s21, s22, s23 = _add_products(s20, s21, s22, s23, a2[k], b0[k], b1[k], b2[k], b3[k])
                    s30, s31, s32, s33 = _add_products(s30, s31, s32, s33, a3[k], b0[k], b1[k], b2[k], b3[k])
                sums = (s00, s01, s02, s03, s10, s11, s12, s13, s20, s21, s22, s23, s30, s31, s32, s33)
                for k in range(16):
                    total[i + k // 4, j + k % 4] += sums[k]
    return total[:n, :n]


@njit(inline="always")
def _four_rows(rows: np.ndarray, i: int, first: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Memory delivers four streams faster than one. Past the end, the last row repeats."""
    last = len(rows) - 1
    return (
        rows[i, first:],
        rows[min(i + 1, last), first:],
        rows[min(i + 2, last), first:],
        rows[min(i + 3, last), first:],
    )


@njit(inline="always")
def _add_products(
    s0: float, s1: float, s2: float, s3: float, a: float, b0: float, b1: float, b2: float, b3: float
) -> tuple[float, float, float, float]:
    return s0 + a * b0, s1 + a * b1, s2 + a * b2, s3 + a * b3


@_compiled
def squares(rows: np.ndarray, copy: np.ndarray | None, start: int, stop: int) -> np.ndarray:
    """Each row's float64 inner product with itself. The same pass can fill a copy."""
    totals = np.zeros(len(rows))
    for i in range(len(rows)):
        row, square = rows[i, start:stop], 0.0
        target = row if copy is None else copy[i, start:stop]
        for k in range(len(row)):
            square += np.float64(row[k]) * np.float64(row[k])
            if copy is not None:
                target[k] = row[k]
        totals[i] = square
    return totals


@_compiled
def clip(rows: np.ndarray, radius: float, out: np.ndarray, start: int, stop: int) -> bool:
    """Shorten a range of rows, each while it is still in the cache. Returns whether every length was finite."""
    for i in range(start, stop):
        length = np.sqrt(squares(rows[i : i + 1], None, 0, rows.shape[1])[0])
        if not np.isfinite(length):
            return False
        row, target, factor = rows[i], out[i], radius / length if length > radius else 1.0
        for k in range(len(row)):
            target[k] = row[k] * factor
    return True


@_compiled
def squares_and_products(rows: np.ndarray, vector: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Each row's float64 inner product with itself, and with `vector`."""
    totals, along = np.zeros((2, len(rows))), vector[start:stop]
    for i in range(len(rows)):
        row, square, product = rows[i, start:stop], 0.0, 0.0
        for k in range(len(row)):
            value = np.float64(row[k])
            square, product = square + value * value, product + value * along[k]
        totals[0, i], totals[1, i] = square, product
    return totals


@_compiled_in_order
def combine(rows: np.ndarray, coefficients: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    factors = np.zeros(len(rows) + 3)
    factors[: len(rows)] = coefficients
    total = _scratch(1, _COMBINE_BLOCK, factors.dtype)[0]
    for first in range(start, stop, len(total)):
        width = min(len(total), stop - first)
        total[:] = 0.0
        # Eight rows at a time, then the rest by fours; the order of the additions is that of the rows.
        for i in range(0, len(rows) - 7, 8):
            (x0, x1, x2, x3), (x4, x5, x6, x7) = _four_rows(rows, i, first), _four_rows(rows, i + 4, first)
            early, late = _four(factors, i), _four(factors, i + 4)
            for k in range(width):
                partial = _add_dot(total[k], early, (x0[k], x1[k], x2[k], x3[k]))
                total[k] = _add_dot(partial, late, (x4[k], x5[k], x6[k], x7[k]))
        for i in range(len(rows) // 8 * 8, len(rows), 4):
            (x0, x1, x2, x3), late = _four_rows(rows, i, first), _four(factors, i)
            for k in range(width):
                total[k] = _add_dot(total[k], late, (x0[k], x1[k], x2[k], x3[k]))
        target = out[first : first + width]
        for k in range(width):
            target[k] = total[k]


@_compiled_in_order
def mix(rows: np.ndarray, shares: np.ndarray, limit: np.floating, out: np.ndarray, start: int, stop: int) -> None:
    """out = shares @ rows in the rows' own type, kept within `limit`. Four rows are added into four at a time."""
    factors = np.zeros((len(out) + 3, len(rows) + 3), rows.dtype)
    factors[: len(out), : len(rows)] = shares
    total = _scratch(4, _MIX_BLOCK + 16, rows.dtype)
    t0, t1, t2, t3 = total[0], total[1], total[2], total[3]
    for first in range(start, stop, _MIX_BLOCK):
        width = min(_MIX_BLOCK, stop - first)
        for i in range(0, len(out), 4):
            total[:] = 0
            for j in range(0, len(rows), 4):
                x0, x1, x2, x3 = _four_rows(rows, j, first)
                c0, c1 = _four(factors[i], j), _four(factors[i + 1], j)
                c2, c3 = _four(factors[i + 2], j), _four(factors[i + 3], j)
                for k in range(width):
                    x = x0[k], x1[k], x2[k], x3[k]
                    t0[k], t1[k] = _add_dot(t0[k], c0, x), _add_dot(t1[k], c1, x)
                    t2[k], t3[k] = _add_dot(t2[k], c2, x), _add_dot(t3[k], c3, x)
            for row in range(i, min(i + 4, len(out))):
                source, target = total[row - i], out[row, first : first + width]
                for k in range(width):
                    target[k] = limit if source[k] > limit else -limit if source[k] < -limit else source[k]


@njit(inline="always")
def _four(values: np.ndarray, i: int) -> _Four:
    return values[i], values[i + 1], values[i + 2], values[i + 3]


@njit(inline="always")
def _add_dot(total: float, a: _Four, b: _Four) -> float:
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


def _instruction(name: str) -> Any:
    """One of LLVM's functions of two floats, whose result means nothing if either is NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind, kind]))
        return builder.call(function, arguments, fastmath=["nnan", "nsz"])

    return intrinsic(lambda _, a, b: (a(a, a), emit))


# Written as a choice, a value that may stay in its place becomes a masked store, which is slow on AMD without AVX-512.
_smaller, _larger = _instruction("llvm.minnum"), _instruction("llvm.maxnum")


@_compiled
def _sort_block(rows: np.ndarray, network: np.ndarray, first: int, width: int, block: np.ndarray) -> bool:
    """Sort many columns at once into `block`, with a comparator network. Returns whether every value was finite."""
    finite = True
    for i in range(len(rows)):
        source, target = rows[i, first : first + width], block[i]
        for k in range(width):
            target[k] = source[k]
            finite &= source[k] - source[k] == 0
    for pair in range(len(network)):
        low, high = network[pair, 0], network[pair, 1]
        for k in range(SORT_BLOCK):
            a, b = block[low, k], block[high, k]
            block[low, k] = _smaller(a, b)
            block[high, k] = _larger(a, b)
    return finite


@_compiled
def trimmed_mean(rows: np.ndarray, network: np.ndarray, trim: int, out: np.ndarray, start: int, stop: int) -> bool:
    """Each column's mean without its `trim` largest and smallest values. Returns whether every value was finite."""
    n, finite = len(rows), True
    block = _scratch(n, SORT_BLOCK, rows.dtype)
    total = np.empty(SORT_BLOCK)
    for first in range(start, stop, SORT_BLOCK):
        width = min(SORT_BLOCK, stop - first)
        finite &= _sort_block(rows, network, first, width, block)
        total[:] = 0.0
        for i in range(trim, n - trim):
            for k in range(SORT_BLOCK):
                total[k] += block[i, k]
        target = out[first : first + width]
        for k in range(width):
            target[k] = total[k] / (n - 2 * trim)
    return finite


@_compiled_in_order
def near_median(rows: np.ndarray, network: np.ndarray, count: int, out: np.ndarray, start: int, stop: int) -> bool:
    """Each column's mean of the `count` values nearest to its median. Returns whether every value was finite."""
    n, finite = len(rows), True
    block = _scratch(n, SORT_BLOCK, rows.dtype)
    total, twice_median = np.empty(SORT_BLOCK), np.empty(SORT_BLOCK)
    for first in range(start, stop, SORT_BLOCK):
        width = min(SORT_BLOCK, stop - first)
        finite &= _sort_block(rows, network, first, width, block)
        for k in range(SORT_BLOCK):
            twice_median[k] = np.float64(block[(n - 1) // 2, k]) + block[n // 2, k]
        # The window starts at the bottom. Each move up replaces its lowest value, in that value's place.
        for i in range(n - count):
            lowest, above = block[i % count], block[i + count]
            for k in range(SORT_BLOCK):
                a, b = lowest[k], above[k]
                lowest[k] = _larger(a, b if np.float64(a) + b < twice_median[k] else np.float32(-np.inf))
        total[:] = 0.0
        for i in range(count):
            for k in range(SORT_BLOCK):
                total[k] += block[i, k]
        target = out[first : first + width]
        for k in range(width):
            target[k] = total[k] / count
    return finite

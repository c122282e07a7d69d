"""Compiled CPU loops behind `sparse`. `start` and `stop` count from the column `first`."""

import numpy as np
from numba import njit

_BLOCK = 2048


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def statistics(rows: np.ndarray, floors: np.ndarray, first: int, start: int, stop: int) -> np.ndarray:
    totals = np.zeros((3, len(rows)))
    for i in range(len(rows)):
        row, floor = rows[i, first + start : first + stop], floors[i]
        square = positive = negative = 0.0
        for k in range(len(row)):
            value = np.float64(row[k]) if abs(row[k]) >= floor else 0.0
            square += value * value
            positive += 1.0 if value > 0 else 0.0
            negative += 1.0 if value < 0 else 0.0
        totals[0, i], totals[1, i], totals[2, i] = square, positive, negative
    return totals


@njit(cache=True, nogil=True, fastmath={"contract"})
def combine(
    rows: np.ndarray, floors: np.ndarray, first: int, coefficients: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    for left in range(start, stop, _BLOCK):
        total = np.zeros(min(_BLOCK, stop - left))
        for i in np.flatnonzero(coefficients):
            row, floor, factor = rows[i, first + left :], floors[i], coefficients[i]
            for k in range(len(total)):
                total[k] += factor * (np.float64(row[k]) if abs(row[k]) >= floor else 0.0)
        out[left : left + len(total)] = total

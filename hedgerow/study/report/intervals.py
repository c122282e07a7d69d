"""Student's t over seeds: the interval of a mean, and the paired comparison of two."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.95


def half_width(values: ArrayLike) -> np.ndarray:
    """Of the confidence interval of the mean over the first axis. One value has none, which is NaN."""
    values = np.asarray(values, float)
    if (count := len(values)) < 2:
        return np.full(values.shape[1:], np.nan)
    from scipy.special import stdtrit

    return stdtrit(count - 1, (1 + LEVEL) / 2) * values.std(axis=0, ddof=1) / math.sqrt(count)


class Difference(NamedTuple):
    pairs: int
    mean: float
    half_width: float
    p: float
    """Two-sided. NaN where every pair differs by the same amount, since t is then undefined."""


def paired(first: Mapping[int, float], second: Mapping[int, float]) -> Difference | None:
    """First minus second, on the seeds that both have; None if there are fewer than two."""
    gaps = np.array([first[seed] - second[seed] for seed in first if seed in second])
    if len(gaps) < 2:
        return None
    # Accuracies are counts over one test set, so equal gaps are common and differ only by rounding.
    if np.ptp(gaps) < 1e-9:
        return Difference(len(gaps), float(gaps.mean()), math.nan, math.nan)
    from scipy.special import stdtr

    t = gaps.mean() / (gaps.std(ddof=1) / math.sqrt(len(gaps)))
    return Difference(len(gaps), float(gaps.mean()), float(half_width(gaps)), float(2 * stdtr(len(gaps) - 1, -abs(t))))


def holm(ps: Sequence[float]) -> list[float]:
    """Holm's adjustment for making all of these tests. A NaN counts as a test, and stays NaN."""
    order, adjusted = np.argsort(ps), np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.array(ps)[order] * np.arange(len(ps), 0, -1)).clip(max=1)
    return adjusted.tolist()

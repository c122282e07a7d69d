"""The exact median of a growing history, at a cost that hardly grows with it."""

from collections.abc import Iterable, Sequence

import numpy as np

_RECENT = 1024
_EMPTY = np.empty(0)


class RunningMedian:
    def __init__(self, ordered: np.ndarray = _EMPTY, recent: np.ndarray = _EMPTY) -> None:
        # Neither array is ever written to, so histories share them.
        self._sorted, self._recent = ordered, recent

    def plus(self, values: Iterable[float]) -> "RunningMedian":
        """A longer history, with this one left as it is."""
        recent = np.concatenate([self._recent, np.fromiter(values, float)])
        if len(recent) <= _RECENT:
            return RunningMedian(self._sorted, recent)
        recent.sort()
        return RunningMedian(np.insert(self._sorted, self._sorted.searchsorted(recent), recent))

    def median_with(self, extra: Sequence[float]) -> float:
        """The median if `extra` were added. k more values move it by at most k places, so only those are read."""
        untouched = max((len(self._sorted) - len(self._recent) - len(extra)) // 2 - 1, 0)
        values = np.concatenate([self._sorted[untouched : len(self._sorted) - untouched], self._recent, extra])
        values.sort()
        return float(values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2

    def values(self) -> list[float]:
        return [*self._sorted.tolist(), *self._recent.tolist()]

"""Holding out windows of a time series, so that no step of it is both trained on and scored."""

import logging
from typing import NamedTuple

import numpy as np

from hedgerow.common.errors import InputError

log = logging.getLogger(__name__)

_TRIED, _WIDEST = 100, 16
_MIXERS = np.random.RandomState(0).randint(2**64, size=2 * _WIDEST, dtype=np.uint64)


class Windows(NamedTuple):
    series: np.ndarray
    """For each row, which run of overlapping windows it is in."""
    places: np.ndarray
    """Its place in that run."""
    reach: int
    """How many of the following windows share a step with it."""


class TimeSplit(NamedTuple):
    held_out: np.ndarray
    kept: np.ndarray
    """All but the training windows that overlap a test window."""
    groups: np.ndarray
    """Stretches of time, which a further split keeps whole."""


def split_in_time(inputs: np.ndarray, origin: object, given: np.ndarray | None = None) -> TimeSplit | None:
    """If the rows are overlapping windows, in any order. A `given` test set stays, unless it was drawn at random."""
    if not (windows := _windows_in(inputs)):
        return None
    series, places, reach = windows
    lengths = np.bincount(series)[series]
    # Long series lose their last fifth to the test set, and of the short ones every fifth is held out whole.
    is_long = lengths >= 5 * reach
    ends = np.where(is_long, places >= lengths - lengths // 5, series % 5 == 4)
    groups = 10 * series + np.where(is_long, 10 * places // lengths, 0)
    moments = series * (len(series) + reach) + places
    for held_out in ([] if given is None else [given]) + [ends]:
        tested = np.sort(moments[held_out])
        kept = held_out | (tested.searchsorted(moments - reach) == tested.searchsorted(moments + reach, "right"))
        if held_out.any() and (kept & ~held_out).sum() > (~held_out).sum() * 0.6:
            if held_out is not given or not kept.all():
                log.info(
                    "%s is split in time, as its windows overlap; %d that share steps with the test set are left out.",
                    *(origin, (~kept).sum()),
                )
            return TimeSplit(held_out, kept, groups)
    raise InputError(
        f"{origin} holds windows that overlap too much to test on steps that were not trained on; use a longer series "
        "or shorter windows, or add person=none to split them at random"
    )


def _windows_in(inputs: np.ndarray) -> Windows | None:
    """Time may run along either axis of a sample. Windows that share under half, and under 16 steps, are not seen."""
    for axis in range(1, inputs.ndim) if inputs.ndim <= 3 and len(inputs) >= 10 else ():
        if (length := inputs.shape[axis]) < 3:
            continue
        steps = inputs if inputs.ndim == 2 else inputs.sum(axis=3 - axis, dtype=np.float64)
        width = min(_WIDEST, (length + 1) // 2)
        openings, tried = _keys(steps[:, :width]), slice(None, None, len(steps) // _TRIED + 1)
        # Where openings repeat, as blank margins do, a match would say nothing.
        if len(known := np.unique(openings)) < 0.9 * len(steps):
            continue
        for stride in range(1, length - width + 1):
            later = _keys(steps[tried, stride : stride + width])
            found = known[known.searchsorted(later) % len(known)] == later
            if (found & (later != openings[tried])).mean() >= 0.45:
                return _chained(openings, _keys(steps[:, stride : stride + width]), (length - 1) // stride)
    return None


def _keys(steps: np.ndarray) -> np.ndarray:
    """A hash of each row."""
    bits = steps.astype(np.float64, order="C").view(np.uint32).astype(np.uint64)
    return bits @ _MIXERS[: bits.shape[1]]


def _chained(openings: np.ndarray, continuations: np.ndarray, reach: int) -> Windows:
    """A window is followed by the next row that opens as it continues, or else by any such row."""
    count, rows = len(openings), dict(zip(openings.tolist(), range(len(openings)), strict=True))
    following = np.array([rows.get(key, -1) for key in continuations.tolist()])
    in_order = np.flatnonzero(continuations[:-1] == openings[1:])
    following[in_order] = in_order + 1
    series, places, number = np.full(count, -1), np.zeros(count, int), 0
    for row in [*np.setdiff1d(np.arange(count), following), *range(count)]:
        place = 0
        while row >= 0 and series[row] < 0:
            series[row], places[row], row, place = number, place, following[row], place + 1
        number += bool(place)
    return Windows(series, places, reach)

"""An app's arrays as the vectors that a rule takes, and back."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from flwr.app import Array
from torch import Tensor

from hedgerow.aggregation.form import Form, Reply
from hedgerow.aggregation.origin import Origin, as_real
from hedgerow.common.layout import Layout

from .arrays import stored_as, values_of

# Values in a block that stays in the processor's cache.
_BLOCK = 2**19


class FlatModel(Origin):
    """The origin of a round whose replies need not resemble the arrays that were sent.

    Args:
        replies: Those that have the round's form.
        buffers: Keys of statistics, beyond those known by type and name. None sends every array through the rule.
    """

    def __init__(self, form: Form, replies: Collection[Reply], buffers: Collection[str] | None) -> None:
        arrays, masks = {}, {}
        for key, dtype in form.types.items():
            start, was_sent = _start(form, key, replies)
            finite = np.isfinite(start)
            arrays[key] = start if finite.all() else np.where(finite, start, np.zeros((), start.dtype))
            if was_sent and arrays[key] is not start:
                # What most replies also leave not finite, as in an attention mask, stays.
                votes = sum(~np.isfinite(as_real(reply.arrays[key], dtype)) for reply in replies)
                masks[key] = ~finite & (2 * votes > len(replies))
        whole = [key for key, dtype in form.types.items() if dtype.kind in "iub"]
        layout = None if buffers is None else Layout.of_arrays(arrays, [*buffers, *whole])
        # A model of counts alone still goes through the rule.
        if layout is None or not layout.trained:
            layout = Layout({key: array.shape for key, array in arrays.items()})
        super().__init__(form, arrays, layout, masks)

    def vector(self) -> Tensor:
        with np.errstate(over="ignore"):
            parts = [self._start[slot.key] for slot in self.layout.slots]
            return torch.from_numpy(np.concatenate(parts, dtype=self.precision))

    def combination(self, replies: Collection[Reply], coefficients: Tensor) -> Tensor:
        """`coefficients` times the matrix of updates, a block at a time, without ever holding that matrix."""
        total, factors = np.empty(self.layout.size, self.precision), coefficients.numpy().astype(self.precision)
        width = max(_BLOCK // len(replies), 1024)
        scratch = np.empty((len(replies), width), self.precision)
        for slot in self.layout.slots:
            flat, own = [self._flat(slot.key, reply) for reply in replies], total[slot.columns]
            for start in range(0, len(own), width):
                part = slice(start, start + width)
                block = scratch[:, : len(own[part])]
                with np.errstate(all="ignore"):
                    for reply, values, out in zip(replies, flat, block, strict=True):
                        self._subtract(slot.key, values, reply.is_delta, part, out)
                    np.matmul(factors, block, out=own[part])
        return torch.from_numpy(total)

    def moved(self, change: Tensor, twins: Mapping[str, str], fractions: bool) -> dict[str, Array] | None:
        """The origin plus `change`, in the replies' types; None if that overflows one.

        With `fractions`, whole numbers come back as float64, as they do from FedAvg.
        """
        changes, arrays = self.layout.arrays(change), {}
        for key, origin in self.arrays.items():
            step, storage, usual = changes[twins.get(key, key)], self.form.storage[key], self.form.types[key]
            with np.errstate(all="ignore"):
                if usual.kind in "iub" and fractions:
                    total, storage = origin.astype(float) + step, ("float64", np.dtype(float))
                else:
                    total = origin + (step if origin.dtype.kind == "f" else np.rint(step).astype(np.int64))
                if key in self.masks:
                    total = np.where(self.masks[key], as_real(self.form.model[key], usual), total)
                if usual.kind == "c":
                    total = np.ascontiguousarray(total, float).view(complex)[..., 0]
            arrays[key] = stored_as(storage, np.asarray(total))
            finite = np.isfinite(as_real(values_of(arrays[key]), usual))
            if not (finite | self.masks[key] if key in self.masks else finite).all():
                return None
        return arrays


def _start(form: Form, key: str, replies: Collection[Reply]) -> tuple[np.ndarray, bool]:
    """The array from which to measure, and whether the server sent it."""
    sent, dtype = form.model.get(key), form.types[key]
    if sent is None or sent.shape != form.shapes[key] or (sent.dtype.kind == "c" and dtype.kind != "c"):
        # A rule that clips must not shrink an array that the server has not seen, so the median stands in.
        zeros = np.zeros(form.shapes[key], dtype)
        return _lower_median([as_real(zeros if r.is_delta else r.arrays[key], dtype) for r in replies]), False
    return as_real(sent.astype(np.result_type(sent, dtype), copy=False) if dtype.kind in "fc" else sent, dtype), True


def first_model(form: Form, replies: Collection[Reply]) -> dict[str, Array]:
    """The model that most nodes hold; or, of different random ones, a mix with the median spread in each array."""
    return {key: stored_as(form.storage[key], _mix([reply.arrays[key] for reply in replies])) for key in form.shapes}


def _mix(arrays: Sequence[np.ndarray]) -> np.ndarray:
    middle = _lower_median(arrays)
    if middle.dtype.kind != "f" or not middle.size:
        return middle
    # The median of random weights is much narrower than any of them, and a deep network would not learn from it.
    with np.errstate(all="ignore"):
        widening = _lower_median([array.std(dtype=float) for array in arrays]) / middle.std(dtype=float)
        if not np.isfinite(widening) or np.isclose(widening, 1):
            return middle
        centre = middle.mean(dtype=float)
        return centre + widening * (middle - centre)


def _lower_median(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(np.sort(arrays, axis=0)[(len(arrays) - 1) // 2])

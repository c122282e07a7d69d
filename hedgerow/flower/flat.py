"""An app's arrays as the vectors that a rule takes, and back."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import torch
from flwr.app import Array
from torch import Tensor

from hedgerow.common.layout import Layout

from .arrays import array_like, values_of
from .replies import Form, Reply

# Values in a block that stays in the processor's cache.
_BLOCK = 2**19


class FlatModel:
    """The point from which one round's updates are measured.

    Args:
        model: The arrays that were sent.
        replies: Those that have the round's form.
        buffers: Keys of statistics, beyond those known by type and name. None sends every array through the rule.
    """

    def __init__(
        self, model: Mapping[str, np.ndarray], form: Form, replies: Collection[Reply], buffers: Collection[str] | None
    ) -> None:
        self.form, self.model = form, model
        self.masks: dict[str, np.ndarray] = {}
        """Where the model and most replies are not finite, as in an attention mask. Those values stay."""
        self.origin = {key: self._origin(key, replies) for key in form.shapes}
        shapes = {key: array.shape for key, array in self.origin.items()}
        self.layout = Layout(shapes)
        if buffers is not None:
            whole = [key for key, dtype in form.types.items() if dtype.kind in "iub"]
            # A model of counts alone still goes through the rule.
            if (layout := Layout.of_arrays(self.origin, [*buffers, *whole])).trained:
                self.layout = layout
        double = any(array.dtype.kind == "f" and array.itemsize > 4 for array in self.origin.values())
        self.precision = np.float64 if double else np.float32

    def _origin(self, key: str, replies: Collection[Reply]) -> np.ndarray:
        sent, dtype = self.model.get(key), self.form.types[key]
        if sent is None or sent.shape != self.form.shapes[key] or (sent.dtype.kind == "c" and dtype.kind != "c"):
            # The server has not seen this array. A rule that clips must not shrink it, so the median stands in.
            zeros = np.zeros(self.form.shapes[key], dtype)
            weights = [self._real(key, zeros if reply.is_delta else reply.arrays[key]) for reply in replies]
            middle = np.asarray(np.sort(weights, axis=0)[(len(weights) - 1) // 2])
            return np.where(np.isfinite(middle), middle, np.zeros((), middle.dtype))
        sent = self._real(key, sent.astype(np.result_type(sent, dtype), copy=False) if dtype.kind in "fc" else sent)
        if not (finite := np.isfinite(sent)).all():
            votes = sum(~np.isfinite(self._real(key, reply.arrays[key])) for reply in replies)
            self.masks[key] = ~finite & (2 * votes > len(replies))
            return np.where(finite, sent, 0)
        return sent

    def _real(self, key: str, array: np.ndarray) -> np.ndarray:
        """A complex number is two real ones."""
        return np.stack([np.real(array), np.imag(array)], axis=-1) if self.form.types[key].kind == "c" else array

    def vector(self) -> Tensor:
        with np.errstate(over="ignore"):
            parts = [self.origin[slot.key].ravel() for slot in self.layout.slots]
            return torch.from_numpy(np.concatenate(parts, dtype=self.precision))

    def updates(self, replies: Collection[Reply]) -> Tensor:
        """A row for each reply: its arrays less the origin."""
        matrix = np.empty((len(replies), self.layout.size), self.precision)
        for slot in self.layout.slots:
            self._subtraction(slot.key, replies)(slice(None), matrix[:, slot.columns])
        return torch.from_numpy(matrix)

    def combination(self, replies: Collection[Reply], coefficients: Tensor) -> Tensor:
        """`coefficients @ updates(replies)`, a block at a time, without ever holding that matrix."""
        total, factors = np.empty(self.layout.size, self.precision), coefficients.numpy().astype(self.precision)
        width = max(_BLOCK // len(replies), 1024)
        scratch = np.empty((len(replies), width), self.precision)
        for slot in self.layout.slots:
            subtract, own = self._subtraction(slot.key, replies), total[slot.columns]
            for start in range(0, len(own), width):
                columns = slice(start, start + width)
                subtract(columns, block := scratch[:, : len(own[columns])])
                with np.errstate(all="ignore"):
                    np.matmul(factors, block, out=own[columns])
        return torch.from_numpy(total)

    def _subtraction(self, key: str, replies: Collection[Reply]) -> Callable[[slice, np.ndarray], None]:
        """Writes some of one array's columns of each reply's update."""
        origin, mask = self.origin[key].ravel(), self.masks[key].ravel() if key in self.masks else None
        rows = [self._real(key, reply.arrays[key]).ravel() for reply in replies]
        types = [np.promote_types(row.dtype, self.precision) for row in rows]

        def subtract(columns: slice, out: np.ndarray) -> None:
            start = origin[columns]
            with np.errstate(all="ignore"):
                for reply, row, exact, target in zip(replies, rows, types, out, strict=True):
                    np.subtract(row[columns], 0 if reply.is_delta else start, out=target, dtype=exact)
            if mask is not None:
                out[:, mask[columns]] = 0

        return subtract

    def moved(self, change: Tensor, twins: Mapping[str, str], fractions: bool) -> dict[str, Array] | None:
        """The origin plus `change`, in the replies' types; None if that overflows one.

        With `fractions`, whole numbers come back as float64, as they do from FedAvg.
        """
        changes, arrays = self.layout.arrays(change), {}
        for key, origin in self.origin.items():
            step, example, kind = changes[twins.get(key, key)], self.form.examples[key], self.form.types[key].kind
            with np.errstate(all="ignore"):
                if kind in "iub" and fractions:
                    total, example = origin.astype(float) + step, Array(np.zeros(0))
                else:
                    total = origin + (step if origin.dtype.kind == "f" else np.rint(step).astype(np.int64))
                if key in self.masks:
                    total = np.where(self.masks[key], self._real(key, self.model[key]), total)
                total = np.ascontiguousarray(total, float).view(complex)[..., 0] if kind == "c" else np.asarray(total)
            arrays[key] = array_like(example, total)
            finite = np.isfinite(self._real(key, values_of(arrays[key])))
            if not (finite | self.masks[key] if key in self.masks else finite).all():
                return None
        return arrays

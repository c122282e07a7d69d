"""A model that the server sent, as the point from which the updates trained on it are measured."""

import numpy as np

from hedgerow.common.layout import Layout

from .form import Arrays, Form, Reply


class Origin:
    """`arrays` are real and finite. `masks` mark the values that no update may change."""

    def __init__(self, form: Form, arrays: Arrays, layout: Layout, masks: Arrays | None = None) -> None:
        self.form, self.arrays, self.layout, self.masks = form, arrays, layout, masks or {}
        double = any(array.dtype.kind == "f" and array.itemsize > 4 for array in arrays.values())
        self.precision = np.float64 if double else np.float32
        self._start = {key: array.ravel() for key, array in arrays.items()}

    def write_update(self, reply: Reply, row: np.ndarray) -> None:
        """Fill a row with the reply's arrays less the origin."""
        with np.errstate(all="ignore"):
            for slot in self.layout.slots:
                self._subtract(slot.key, self._flat(slot.key, reply), reply.is_delta, slice(None), row[slot.columns])

    def _flat(self, key: str, reply: Reply) -> np.ndarray:
        return as_real(reply.arrays[key], self.form.types[key]).ravel()

    def _subtract(self, key: str, values: np.ndarray, is_delta: bool, part: slice, out: np.ndarray) -> None:
        exact = np.promote_types(values.dtype, self.precision)
        np.subtract(values[part], 0 if is_delta else self._start[key][part], out=out, dtype=exact)
        if key in self.masks:
            out[self.masks[key].ravel()[part]] = 0


def as_real(array: np.ndarray, usual: np.dtype) -> np.ndarray:
    """Where the usual type is complex, each number is two real ones."""
    return np.stack([np.real(array), np.imag(array)], axis=-1) if usual.kind == "c" else array

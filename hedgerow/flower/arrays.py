"""Flower's `Array` as NumPy values and back, in any type."""

import numpy as np
import torch
from flwr.app import Array
from flwr.common import Parameters

from hedgerow.aggregation.form import Storage
from hedgerow.common.npy import read_npy, write_npy

BFLOAT16 = "bfloat16"
NUMPY = "numpy.ndarray"


def values_of(array: Array) -> np.ndarray:
    """Raises ValueError for bytes that are not numbers. NumPy has no bfloat16, so that becomes float32, exactly."""
    if array.dtype != BFLOAT16:
        return read_npy(array.data)
    bits = read_npy(array.data, opaque=True)
    if bits.itemsize != 2:
        raise ValueError("its values are not two bytes each")
    return np.asarray(bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def arrays_in(parameters: Parameters) -> dict[str, Array]:
    """The older API's list of arrays, keyed by place."""
    return {str(place): Array("", (), NUMPY, data) for place, data in enumerate(parameters.tensors)}


def storage_of(array: Array) -> Storage:
    return array.dtype, read_npy(array.data, opaque=True).dtype


def array_like(original: Array, values: np.ndarray) -> Array:
    return stored_as(storage_of(original), values)


def stored_as(storage: Storage, values: np.ndarray) -> Array:
    """Integers are rounded, and what is too large becomes infinite."""
    name, stored = storage
    if name == BFLOAT16:
        values = torch.tensor(values).bfloat16().view(torch.int16).numpy().view(stored)
    else:
        with np.errstate(all="ignore"):
            rounds = stored.kind in "iub" and values.dtype.kind == "f"
            values = np.asarray(np.rint(values) if rounds else values).astype(stored, copy=False)
    return Array(name, tuple(values.shape), NUMPY, write_npy(values))

"""Flower's `Array` as NumPy values and back, in any type."""

import numpy as np
import torch
from flwr.app import Array
from flwr.common import Parameters

from hedgerow.common.npy import read_npy, write_npy

BFLOAT16 = "bfloat16"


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
    return {str(place): Array("", (), "numpy.ndarray", data) for place, data in enumerate(parameters.tensors)}


def stored_type(array: Array) -> np.dtype:
    return read_npy(array.data, opaque=True).dtype


def array_like(original: Array, values: np.ndarray) -> Array:
    """`values` in the type of `original`. Integers are rounded, and what is too large becomes infinite."""
    stored = stored_type(original)
    if original.dtype == BFLOAT16:
        values = torch.tensor(values).bfloat16().view(torch.int16).numpy().view(stored)
    else:
        with np.errstate(all="ignore"):
            rounds = stored.kind in "iub" and values.dtype.kind == "f"
            values = np.asarray(np.rint(values) if rounds else values).astype(stored, copy=False)
    return Array(original.dtype, tuple(values.shape), original.stype, write_npy(values))

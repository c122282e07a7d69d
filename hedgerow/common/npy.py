"""Reading NumPy-format bytes from another party, without copying them or trusting their header."""

import io
import math
from functools import lru_cache

import numpy as np

_PREAMBLE = 10
_LONGEST_HEADER = 1024


def read_npy(content: bytes, *, opaque: bool = False) -> np.ndarray:
    """A read-only view of the numbers in `content`. Raises ValueError for anything else.

    `opaque` also admits values that are bare bytes, which is how NumPy saves bfloat16.
    """
    offset = _PREAMBLE + int.from_bytes(content[_PREAMBLE - 2 : _PREAMBLE], "little")
    shape, fortran_order, dtype = _read_header(content[: min(offset, _LONGEST_HEADER)])
    if any(type(length) is not int or length < 0 for length in shape):
        raise ValueError("its shape is not made of lengths")
    if not (dtype.kind in "fiubc" or (opaque and dtype == "V2")):
        raise ValueError(f"its values are not numbers, but of type {dtype.str}")
    if len(content) - offset != math.prod(shape) * dtype.itemsize:
        raise ValueError("its bytes do not match its header")
    return np.frombuffer(content, dtype, offset=offset).reshape(shape, order="F" if fortran_order else "C")


@lru_cache(maxsize=1024)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file = io.BytesIO(header)
    try:
        np.lib.format.read_magic(file)
        return np.lib.format.read_array_header_1_0(file)
    except Exception as error:  # NumPy lets its parser's many errors through.
        raise ValueError("it is not a NumPy array") from error


def write_npy(array: np.ndarray) -> bytes:
    """As `np.save`, which copies the values three times on their way to bytes."""
    array, header = np.asarray(array, order="C"), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return b"".join([header.getvalue(), array.reshape(-1).view(np.uint8).data])

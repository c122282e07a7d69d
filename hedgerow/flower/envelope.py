"""How a Flower app's arrays look under compression, to the server and the nodes alike.

A short marker stands in for each large array, and one more array at the end holds the bits for them all.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from flwr.app import Array
from torch import Tensor

from hedgerow.aggregation.compression import FEWEST_VALUES
from hedgerow.common.randomness import Purpose, stream
from hedgerow.common.tensors import pack, unpack

from .arrays import BFLOAT16, NUMPY, values_of

KEY = "hedgerow.compressed"
MOVED, SAME = b"~", b"="
LACKS_MODEL = "this node holds another model than the one that the steps start from"
# A vector up to this long may be a normalisation layer's statistics, which noise could make negative.
_LONGEST_STATISTIC = 2**14

Large = dict[int, np.ndarray]
"""By each array's place among all."""


class Envelope(NamedTuple):
    body: bytes = b""
    """A request's steps, or a reply's update."""
    mark: int = 0
    """Of all the large arrays that a request means."""
    seed: int = 0
    """The server's choice, for the reply."""

    def array(self) -> Array:
        body = torch.from_numpy(np.frombuffer(self.body, np.uint8).copy())
        content = KEY.encode() + pack({"head": torch.tensor([self.mark, self.seed]), "body": body})
        return Array("uint8", (len(content),), NUMPY, content)

    @property
    def rotation(self) -> np.random.Generator:
        return stream(self.seed, Purpose.STAGE)


def opened(arrays: Mapping[str, Array]) -> tuple[dict[str, Array], Envelope | None]:
    """The app's own arrays, and the envelope if there is one. Raises ValueError for one that is unreadable."""
    *own, last = list(arrays.items()) or [None]
    if last is None or not last[1].data.startswith(KEY.encode()):
        return dict(arrays), None
    parts = unpack(last[1].data[len(KEY) :], torch.device("cpu"))
    if {key: (part.dtype, part.ndim) for key, part in parts.items()} != _FORM or len(parts["head"]) != 2:
        raise ValueError("its envelope has other parts than Hedgerow writes")
    return dict(item for item in own if item), Envelope(parts["body"].numpy().tobytes(), *parts["head"].tolist())


_FORM = {"head": (torch.int64, 1), "body": (torch.uint8, 1)}


def sealed(arrays: Mapping[str, Array], markers: Mapping[int, bytes], envelope: Envelope) -> dict[str, Array]:
    short = {
        key: Array(array.dtype, tuple(array.shape), array.stype, markers[place]) if place in markers else array
        for place, (key, array) in enumerate(arrays.items())
    }
    return short | {KEY: envelope.array()}


def large_in(arrays: Iterable[Array]) -> Large:
    """The arrays to compress: finite matrices and very long vectors, in single or double precision."""
    large = {}
    for place, array in enumerate(arrays):
        with suppress(ValueError):
            if array.dtype != BFLOAT16 and (values := values_of(array)).dtype in (np.float32, np.float64):
                is_large = sum(side > 1 for side in values.shape) > 1 or values.size > _LONGEST_STATISTIC
                large |= {place: values} if is_large and np.isfinite(values).all() else {}
    return large if sum(values.size for values in large.values()) >= FEWEST_VALUES else {}


def joined(arrays: Iterable[np.ndarray]) -> Tensor:
    with np.errstate(over="ignore"):
        return torch.from_numpy(np.concatenate([np.zeros(0), *(a.ravel() for a in arrays)], dtype=np.float32))


def parted(vector: Tensor, like: Large, places: Sequence[int]) -> Large:
    """The inverse of `joined`, for the arrays at these places."""
    parts = zip(places, vector.split([like[place].size for place in places]), strict=True)
    return {place: part.numpy().reshape(like[place].shape).astype(like[place].dtype) for place, part in parts}

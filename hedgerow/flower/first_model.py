"""The model that a run starts from, where Flower's older API would take any one node's word for it."""

from collections.abc import Collection

import numpy as np
from flwr.app import Array

from .arrays import array_like
from .replies import Form, Reply


def first_model(form: Form, replies: Collection[Reply]) -> dict[str, Array]:
    """The model that most nodes hold; or, of different random ones, a mix with the median spread in each array."""
    return {
        key: array_like(form.examples[key], _middle([reply.arrays[key] for reply in replies])) for key in form.shapes
    }


def _middle(arrays: list[np.ndarray]) -> np.ndarray:
    place = (len(arrays) - 1) // 2
    middle = np.asarray(np.sort(arrays, axis=0)[place])
    if middle.dtype.kind != "f" or not middle.size:
        return middle
    # The median of random weights is much narrower than any of them, and a deep network would not learn from it.
    with np.errstate(all="ignore"):
        widening = np.sort([array.std(dtype=float) for array in arrays])[place] / middle.std(dtype=float)
        if not np.isfinite(widening) or np.isclose(widening, 1):
            return middle
        centre = middle.mean(dtype=float)
        return centre + widening * (middle - centre)

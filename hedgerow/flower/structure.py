"""What a model's bare arrays do not say, read from what most clients did to them."""

import logging
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.layout import Layout

log = logging.getLogger("flwr")

# An update this many times as long as the median one is not taken for honest training.
_OUTLANDISH = 10


def respect_structure(matrix: Tensor, layout: Layout, model: Mapping[str, np.ndarray], f: int) -> dict[str, str]:
    """Undo, in place, what attackers alone may have done to frozen arrays. Returns each tied array's first twin.

    An array is frozen if at most f clients changed it, and tied if it equals an earlier one in the model and in all
    but f updates. Tied arrays are then aggregated once.
    """
    suspects = min((len(matrix) - 1) // 2, f)
    overruled: list[str] = []
    twins: dict[str, str] = {}
    seen: dict[tuple[object, ...], list[str]] = {}
    changes = {slot.key: matrix[:, slot.columns] for slot in layout.slots if slot.columns.stop > slot.columns.start}
    for key, change in changes.items():
        if _nearly_all_equal(change, change.new_zeros(()).expand_as(change), suspects):
            overruled += [key] if change.any() else []
            change.zero_()
            continue
        alike = seen.setdefault((model[key].shape, model[key].dtype, model[key].ravel()[:8].tobytes()), [])
        for other in alike:
            if _nearly_all_equal(change, changes[other], suspects) and np.array_equal(model[key], model[other]):
                twins[key] = other
                change.zero_()
                break
        else:
            alike.append(key)
    if overruled:
        log.warning(
            "%d arrays, such as %r, stay as they were: at most %d nodes changed each, and that many may be attackers",
            len(overruled),
            overruled[0],
            suspects,
        )
    return twins


def rarely_trained(matrix: Tensor, layout: Layout, f: int) -> str | None:
    """An array that `respect_structure` would freeze, although a client with an ordinary update changed it."""
    lengths = matrix[:, : layout.trained].norm(dim=1)
    ordinary = lengths <= _OUTLANDISH * lengths.median()
    for key, columns in layout.layers.items():
        changed = matrix[:, columns].any(dim=1)
        if changed.sum() <= f and (changed & ordinary).any():
            return key
    return None


def _nearly_all_equal(first: Tensor, second: Tensor, exceptions: int) -> bool:
    return sum(map(torch.equal, first, second)) >= len(first) - exceptions

"""What a model's bare arrays do not say, read from what most clients did to them."""

from itertools import compress

import numpy as np
import torch
from torch import Tensor

from hedgerow.aggregation.origin import Origin
from hedgerow.aggregation.updates import Updates


def respect_structure(updates: Updates, origin: Origin, f: int) -> tuple[dict[str, str], dict[str, list[int]]]:
    """Undo, in place, what attackers alone may have done to frozen and tied arrays.

    An array is frozen if at most f clients changed it, and tied if it equals an earlier one in the model and in all
    but f updates. Tied arrays are then aggregated once.

    Returns:
        Each tied array's first twin, and the clients whose change to each frozen array was undone.
    """
    suspects, model = min((len(updates.ids) - 1) // 2, f), origin.arrays
    twins: dict[str, str] = {}
    overruled: dict[str, list[int]] = {}
    seen: dict[tuple[object, ...], list[str]] = {}
    changes = {slot.key: updates.matrix[:, slot.columns] for slot in origin.layout.slots if model[slot.key].size}
    for key, change in changes.items():
        if _nearly_all_equal(change, change.new_zeros(()).expand_as(change), suspects):
            if clients := list(compress(updates.ids, change.any(dim=1).tolist())):
                overruled[key] = clients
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
    return twins, overruled


def _nearly_all_equal(first: Tensor, second: Tensor, exceptions: int) -> bool:
    return sum(map(torch.equal, first, second)) >= len(first) - exceptions

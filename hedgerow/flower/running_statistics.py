"""Finding the running statistics of normalisation layers among arrays that PyTorch did not name."""

from collections.abc import Mapping

import numpy as np

_KERAS_NAMES = ("moving_mean", "moving_variance")


def running_statistics(arrays: Mapping[str, np.ndarray], types: Mapping[str, np.dtype]) -> list[str]:
    """The keys of running means and variances: by Keras's names, or in a bare list by the arrays around them.

    A trained array that is mistaken for one takes the median change, so a mistake lets no attacker in.
    """
    keys, values = list(arrays), list(arrays.values())
    if not all(key.isdecimal() for key in keys):
        return [key for key in keys if key.removesuffix(":0").endswith(_KERAS_NAMES)]
    found: list[str] = []
    for place in range(1, len(keys)):
        mean, variance = values[place - 1 : place + 1]
        if keys[place - 1] in found or not all(types[key].kind == "f" for key in keys[place - 1 : place + 1]):
            continue
        if not (mean.shape == variance.shape and variance.ndim == 1 and variance.size and (variance >= 0).all()):
            continue
        # PyTorch follows them with its count of batches.
        counted = place + 1 < len(keys) and values[place + 1].size == 1 and types[keys[place + 1]].kind in "iu"
        if counted or (place >= 3 and _is_batch_norm(*values[place - 3 : place + 1])):
            found += keys[place - 1 : place + 1]
    return found


def _is_batch_norm(scale: np.ndarray, shift: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> bool:
    """Batch normalisation stores a scale, a shift, a mean and a variance. A row of other norms has other values."""
    if not scale.shape == shift.shape == variance.shape or np.allclose(mean, 1, atol=0.25):
        return False
    return bool((scale > 0).mean() > 0.9 and (variance > 0).all() and (shift <= 0).any())

"""Finding groups of clients whose readings stand out together."""

import numpy as np

# How many spreads out a group of f may lie. Honest outliers come in small groups, so those may lie further out.
ALLOWANCE, SMALL_GROUP_POWER = 1.1, 1.5
# A few clients measure a spread poorly, so a smaller f does not make the rule any stricter.
LEAST_FULL_GROUP = 5
# Rounding error is no evidence, and no one round may earn a debt that never fades.
_LEAST_SPREAD, _LARGEST_EXCESS = 1e-4, 100.0


def excess(records: np.ndarray, f: int, least_spread: np.ndarray | float = _LEAST_SPREAD) -> np.ndarray:
    """For each entry, how many times over its allowance the highest group that it belongs to lies; at least 1."""
    offsets = records - np.median(records, axis=0)
    offsets = offsets / np.maximum(np.sort(np.abs(offsets), axis=0)[-1 - f], least_spread)
    worst = np.zeros_like(offsets)
    for size, nearest in enumerate(np.sort(offsets, axis=0)[::-1][:f], start=1):
        allowed = ALLOWANCE * (max(f, LEAST_FULL_GROUP) / size) ** SMALL_GROUP_POWER
        worst = np.maximum(worst, nearest / allowed * (offsets >= nearest))
    return worst.clip(1, _LARGEST_EXCESS)

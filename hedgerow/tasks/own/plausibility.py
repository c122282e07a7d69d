"""Arrays that can be read, but do not mean what they say. They have no names to go by, so only plain cases count."""

import numpy as np

from hedgerow.common.errors import InputError

_PLACEHOLDERS = (-999, -9999, -99999, -999999)
_MANY = 20
_SAMPLES_OF_A_CLASS = 10


def refuse_placeholders(inputs: np.ndarray, origin: str) -> None:
    """Standardising such a value would flatten the real ones."""
    if (least := inputs.min().item()) not in _PLACEHOLDERS:
        return
    values = inputs.reshape(len(inputs), -1)
    values = values[:, (values == least).any(axis=0)]
    if (rest := values[values != least]).size and rest.min() > least / 4:
        raise InputError(
            f"{origin} holds {least:g}, which looks like a placeholder; put a typical value in its place or, if it is "
            "right, scale the features yourself and add standardise=false"
        )


def refuse_row_numbers(inputs: np.ndarray, labels: np.ndarray, origin: str) -> None:
    """Where the samples are sorted by class, their numbers give the answer away."""
    runs = np.count_nonzero(labels[1:] != labels[:-1]) + 1
    if inputs.ndim > 2 or len(inputs) < _MANY or not 1 < runs <= len(labels) / _SAMPLES_OF_A_CLASS:
        return
    counts = (inputs[1:] == inputs[:-1] + 1).mean(axis=0) >= 0.95
    if counts.any() and not counts.all():
        raise InputError(
            f"{origin}: feature {counts.argmax()} only counts the samples, which are sorted by label, so it gives the "
            "answer away; remove it"
        )


def refuse_quantities(classes: np.ndarray, samples: int, origin: str) -> None:
    """Many numbers with few samples each are classes only if they count from 0 or 1."""
    if classes.dtype.kind == "U" or len(classes) <= max(_MANY, samples / _SAMPLES_OF_A_CLASS):
        return
    if classes[0] not in (0, 1) or classes[-1] >= 2 * len(classes):
        raise InputError(
            f"{origin} has {len(classes):,} different labels that do not look like classes; add task=regression for a "
            "quantity, or number the classes from 0"
        )

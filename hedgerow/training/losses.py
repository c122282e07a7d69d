"""The loss that clients descend on: the data set's own, one with class weights, or the user's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.memory import is_out_of_memory
from hedgerow.common.user_code import resolve_function
from hedgerow.experiment.config import BALANCED, Training
from hedgerow.models.objectives import Objective
from hedgerow.tasks import Dataset


class OwnLoss(Objective):
    def __init__(self, name: str) -> None:
        self.name, self.function = name, resolve_function("loss", name)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        try:
            # A regression's one column against its targets would broadcast to a square, without a word.
            value = self.function(outputs[:, 0] if targets.is_floating_point() else outputs, targets)
        except Exception as error:  # The user's own code can raise anything.
            if is_out_of_memory(error):
                raise
            raise InputError(f"loss {self.name} fails: {type(error).__name__}: {excerpt(error)}") from error
        if not isinstance(value, Tensor) or value.ndim or (outputs.requires_grad and not value.requires_grad):
            raise InputError(f"loss {self.name} must return one number for the batch, as a tensor that has a gradient")
        return value.float()


class WeightedLoss(Objective):
    """PyTorch's weighted cross-entropy. Each label comes with its weight, since the clients of a cohort differ."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        labels, weights = targets.unbind(-1)
        return (functional.cross_entropy(outputs, labels.long(), reduction="none") * weights).sum() / weights.sum()


def with_weights(labels: Tensor, class_weights: Tensor) -> Tensor:
    """The targets of `WeightedLoss`, for one client or with a row of each for several."""
    return torch.stack([labels.float(), class_weights.gather(-1, labels)], dim=-1)


def class_weights_of(given: Sequence[float | str], labels: np.ndarray, classes: int) -> np.ndarray:
    """Balanced weights are scikit-learn's, from this client's own labels, so that no count has to leave it."""
    if BALANCED in given:
        return len(labels) / (classes * np.maximum(np.bincount(labels, minlength=classes), 1))
    return np.array(given)


def training_objective(settings: Training, dataset: Dataset) -> Objective:
    """This imports the user's own, so a client first checks that it offers it."""
    given = settings.class_weights
    if not given:
        return OwnLoss(settings.loss) if settings.loss else dataset.objective
    if settings.loss:
        raise InputError("class_weights apply to the built-in loss; weigh the classes inside your own")
    if type(dataset.objective) is not Objective:
        raise InputError("class_weights are for classifiers with one label for each sample")
    if given != (BALANCED,) and (BALANCED in given or len(given) != dataset.class_count):
        classes = dataset.notes().get("classes", list(range(dataset.class_count)))
        raise InputError(
            f"class_weights must be {BALANCED}, or {dataset.class_count} numbers for the classes {excerpt(classes)}"
        )
    if given == (BALANCED,) and settings.skew_correction:
        raise InputError("balanced class_weights already even out each site's classes; set skew_correction = false")
    return WeightedLoss()

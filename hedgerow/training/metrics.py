"""Scores beside accuracy and loss: AUC, balanced accuracy, and the user's own."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.errors import InputError, excerpt, unknown
from hedgerow.common.user_code import resolve_function
from hedgerow.models.objectives import NextToken, Regression
from hedgerow.tasks import Dataset, Samples
from hedgerow.tasks.scoring import batches, score

log = logging.getLogger(__name__)

Metric = Callable[[Tensor, Tensor], Any]
MOST_ENTRIES = 256
_LONGEST_ENTRY = 39


def auc(logits: Tensor, labels: Tensor) -> float:
    """The chance that a sample of a class is rated above one of another class, averaged over the classes present."""
    logits, truth, areas = logits.double(), labels.numpy(), []
    # The margin keeps the order of probabilities that round to 1.
    ratings = (logits - logits.flip(1) if logits.shape[1] == 2 else logits.log_softmax(dim=1)).numpy()
    for label in present if len(present := np.unique(truth)) > 1 else ():
        own, others = ratings[truth == label, label], np.sort(ratings[truth != label, label])
        areas.append((others.searchsorted(own, "left") + others.searchsorted(own, "right")).mean() / (2 * len(others)))
    return float(np.mean(areas)) if areas and logits.isfinite().all() else math.nan


def per_class_accuracy(logits: Tensor, labels: Tensor) -> dict[int, float]:
    """The recall of each class that is present, by its place among the outputs."""
    counts, right = labels.bincount(), labels.bincount((logits.argmax(dim=1) == labels).double())
    return {label: (right[label] / counts[label]).item() for label in labels.unique().tolist()}


def balanced_accuracy(logits: Tensor, labels: Tensor) -> float:
    return float(np.mean(list(per_class_accuracy(logits, labels).values())))


BUILT_IN: dict[str, Metric] = {metric.__name__: metric for metric in (auc, balanced_accuracy, per_class_accuracy)}


def metric_of(key: str) -> str:
    """A metric that gives several numbers has each recorded as NAME/ENTRY."""
    return key.partition("/")[0]


def metrics_of(names: Sequence[str], dataset: Dataset) -> dict[str, Metric]:
    """This imports the user's own, so a client first checks that it offers them."""
    for name in names:
        if name not in BUILT_IN and ":" not in name:
            raise unknown("metric", name, [*BUILT_IN, "MODULE:FUNCTION"])
        if isinstance(dataset.objective, NextToken):
            raise InputError(f"metrics need all the outputs at once, and {dataset.name}'s for every word are too many")
        if name in BUILT_IN and isinstance(dataset.objective, Regression):
            raise InputError(f"{name} is for classifiers, and this is a regression")
        if name == per_class_accuracy.__name__ and dataset.class_count > MOST_ENTRIES:
            raise InputError(f"{name} is for at most {MOST_ENTRIES} classes, and there are {dataset.class_count:,}")
    return {name: BUILT_IN.get(name) or resolve_function("metric", name) for name in names}


@torch.no_grad()
def measure(
    metrics: dict[str, Metric], model: nn.Module, dataset: Dataset, samples: Samples, rows: np.ndarray | None = None
) -> dict[str, float]:
    """Each metric of these rows, or of all. One that fails is NaN, since no score is worth a run."""
    if not metrics:
        return {}
    model.eval()
    pairs = [(model(inputs).cpu(), targets.cpu()) for inputs, targets in batches(dataset, samples, rows)]
    outputs, targets = (torch.cat(side) for side in zip(*pairs, strict=True))
    if isinstance(units := dataset.objective, Regression):
        outputs, targets = (side.double() * units.scale + units.mean for side in (outputs[:, 0], targets))
    values = {}
    for name, metric in metrics.items():
        try:
            entries = _entries(name, metric(outputs.clone(), targets.clone()))
            if sum("/" in key for key in (*values, *entries)) > MOST_ENTRIES:
                raise ValueError(f"the metrics may have {MOST_ENTRIES} entries in all")
            values |= entries
        except Exception as error:  # The user's own code can raise anything.
            log.warning("metric %s gave no number: %s: %s", name, type(error).__name__, excerpt(error))
            values[name] = math.nan
    return values


def _entries(name: str, value: Any) -> dict[str, float]:
    """A number; or those in a mapping, a named tuple, a list or an array, however deep."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, Tensor | np.ndarray):
        value = value.squeeze().tolist()
    if not (hasattr(value, "items") or isinstance(value, list | tuple)):
        if len(name.partition("/")[2]) > _LONGEST_ENTRY:
            raise ValueError(f"the name of an entry may have {_LONGEST_ENTRY} characters")
        return {name: float(value)}
    parts = enumerate(value) if isinstance(value, list | tuple) else value.items()
    return {key: number for entry, part in parts for key, number in _entries(f"{name}/{entry}", part).items()}


def every_score(metrics: dict[str, Metric], model: nn.Module, dataset: Dataset, samples: Samples) -> dict[str, float]:
    return score(model, dataset, samples)._asdict() | measure(metrics, model, dataset, samples)

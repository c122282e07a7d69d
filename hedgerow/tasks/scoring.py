"""Accuracy and loss of a model on held-out samples."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .dataset import Dataset, Samples
from .users import Users

_BATCH = 250


class Score(NamedTuple):
    accuracy: float
    loss: float

    @classmethod
    def of(cls, marks: np.ndarray) -> "Score":
        right, loss, count = marks.sum(axis=0).tolist()
        return cls(right / max(count, 1), loss / max(count, 1))


def batches(dataset: Dataset, samples: Samples, rows: np.ndarray | None) -> Iterator[tuple[Tensor, Tensor]]:
    """These rows, or all, ready for the model."""
    for start in range(0, len(samples.labels if rows is None else rows), _BATCH):
        part = slice(start, start + _BATCH)
        yield dataset.batch(samples.take(part if rows is None else rows[part]))


@torch.no_grad()
def mark(model: nn.Module, dataset: Dataset, samples: Samples, rows: np.ndarray | None = None) -> np.ndarray:
    """`Objective.marks` for these rows, or for all."""
    model.eval()
    count = len(samples.labels if rows is None else rows)
    # Filled in place: small results kept between large temporaries would fragment the heap.
    marks = torch.empty(count, 3, dtype=torch.float64, device=samples.labels.device)
    for part, (inputs, targets) in zip(marks.split(_BATCH), batches(dataset, samples, rows), strict=False):
        part.copy_(dataset.objective.marks(model(inputs), targets))
    return marks.cpu().numpy()


def score(model: nn.Module, dataset: Dataset, samples: Samples) -> Score:
    return Score.of(mark(model, dataset, samples))


def mark_users(model: nn.Module, dataset: Dataset, samples: Samples, users: Users) -> np.ndarray:
    """The total marks of each user."""
    if dataset.scores_users_apart:
        return np.array([mark(model, dataset, samples, users[user]).sum(axis=0) for user in range(len(users))])
    return np.add.reduceat(mark(model, dataset, samples, users.pooled()), users.counts.cumsum() - users.counts)

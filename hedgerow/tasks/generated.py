"""Small data sets that are made in memory, with test sets large enough to show a difference of a point."""

from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import nn

from hedgerow.models.objectives import Objective, Regression
from hedgerow.models.perceptron import perceptron

from .dataset import DATASETS, Dataset, Samples, Split
from .digits import Digits

_TEST_SAMPLES = 5000
# NumPy keeps the draws of this older generator the same in every release.
Random = np.random.RandomState
Arrays = tuple[np.ndarray, np.ndarray]


class Generated(Dataset):
    """The task and its samples are the same in every run. `samples` is how many there are to train on."""

    features: ClassVar[int] = 20

    samples: Annotated[int, Field(ge=10, le=10**6)] = 2000

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.features,)

    def draw(self, count: int, split: Split, random: Random) -> Arrays:
        """Inputs and labels."""
        raise NotImplementedError

    def load(self, split: Split) -> Samples:
        count, key = (_TEST_SAMPLES, 2) if split == "test" else (self.samples, 1)
        inputs, labels = self.draw(count, split, Random(key))
        return Samples(torch.from_numpy(inputs).float(), torch.from_numpy(labels))

    def model(self) -> nn.Module:
        return perceptron(int(np.prod(self.input_shape)), 32, self.class_count)


@DATASETS.register("blobs")
class Blobs(Generated):
    """Generated: eight classes in 20 dimensions. Each is two overlapping clouds, so no linear model suffices."""

    @property
    def class_count(self) -> int:
        return 8

    def draw(self, count: int, split: Split, random: Random) -> Arrays:
        centres = Random(0).normal(0, 0.8, (2 * self.class_count, self.features))
        clouds = random.randint(len(centres), size=count, dtype=np.int64)
        return centres[clouds] + random.normal(size=(count, self.features)), clouds % self.class_count


@DATASETS.register("smudged-digits")
class SmudgedDigits(Generated):
    """Noisy copies of `digits`, each moved by up to half a pixel. The test copies are of its held-out pictures.

    With `convolutional`, the reference model is a small convolutional net.
    """

    convolutional: bool = False

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (1, 8, 8)

    def draw(self, count: int, split: Split, random: Random) -> Arrays:
        originals = Digits().load(split)
        pixels, labels = originals.take(np.resize(random.permutation(len(originals.labels)), count))
        pictures = pixels.numpy()[:, None] / 8
        for axis in (2, 3):
            move = random.uniform(-0.5, 0.5, (count, 1, 1, 1))
            moved = np.where(move > 0, np.roll(pictures, 1, axis), np.roll(pictures, -1, axis))
            pictures += abs(move) * (moved - pictures)
        return pictures - 0.6 + random.normal(0, 0.2, pictures.shape), labels.numpy()

    def model(self) -> nn.Module:
        if not self.convolutional:
            return super().model()
        return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 10))


@DATASETS.register("curve")
class Curve(Generated):
    """Generated: a regression on 20 correlated columns. The target has a variance of 1, of which a tenth is noise."""

    @property
    def class_count(self) -> int:
        return 1

    @cached_property
    def objective(self) -> Objective:
        return Regression(0.0, 1.0)

    def blank(self, count: int) -> Samples:
        return Samples(torch.zeros(count, self.features), torch.zeros(count))

    def draw(self, count: int, split: Split, random: Random) -> Arrays:
        return _table(count, self.features, random)


@DATASETS.register("rare-events")
class RareEvents(Generated):
    """Generated: the table of `curve`, in which the tenth of the rows with the highest target are the second class."""

    @property
    def class_count(self) -> int:
        return 2

    def draw(self, count: int, split: Split, random: Random) -> Arrays:
        rows, risk = _table(count, self.features, random)
        return rows, (risk > np.quantile(risk, 0.9)).astype(np.int64)


def _table(count: int, columns: int, random: Random) -> Arrays:
    task = Random(0)
    mixing = np.eye(columns) + task.normal(0, 0.15, (columns, columns))
    rows = random.normal(size=(count, columns)) @ (mixing / np.linalg.norm(mixing, axis=0))
    trend, bend, first, second = (rows @ task.normal(0, columns**-0.5, (columns, 4))).T
    signal = trend + 0.7 * abs(bend) + 0.7 * np.tanh(first) * np.tanh(second)
    target = 3 * signal / signal.std() + random.normal(size=count)
    return rows, (target - target.mean()) / target.std()

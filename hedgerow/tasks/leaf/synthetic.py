from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import nn

from hedgerow.common.errors import InputError
from hedgerow.models.leaf import glorot
from hedgerow.tasks.dataset import DATASETS

from .corpus import Record
from .dataset import LeafDataset
from .leaf_json import labels_of, vectors_of
from .selection import Seed
from .store import Store

_MAX_VALUES = 2**30
_MEAN_SAMPLES = 110


@DATASETS.register("synthetic")
class Synthetic(LeafDataset):
    """LEAF: generated tasks, each with its own features and a linear classifier drawn around a cluster's centre.

    `clusters` is how many, all equally likely, or their probabilities, as in 0.7/0.3.
    """

    tasks: Annotated[int, Field(ge=1, le=10**6)] = 1000
    classes: Annotated[int, Field(ge=2, le=1000)] = 5
    dimensions: Annotated[int, Field(ge=1, le=10_000)] = 60
    clusters: Annotated[str, Field(pattern=r"^([1-9]\d?|(\d*\.?\d+/){1,98}\d*\.?\d+)$")] = "1"
    seed: Seed = 931231

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.isclose(self._probabilities.sum(), 1, rtol=0, atol=1e-9):
            raise InputError(f"synthetic: the probabilities in clusters={self.clusters} must sum to 1")
        if self.tasks * _MEAN_SAMPLES * self.dimensions > _MAX_VALUES:
            raise InputError(f"synthetic: tasks x dimensions may be at most {_MAX_VALUES // _MEAN_SAMPLES:,}")

    @property
    def _probabilities(self) -> np.ndarray:
        if self.clusters.isdecimal():
            return np.full(int(self.clusters), 1 / int(self.clusters))
        return np.array(self.clusters.split("/"), float)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.dimensions,)

    @property
    def class_count(self) -> int:
        return self.classes

    def model(self) -> nn.Module:
        # LEAF puts a sigmoid before the softmax loss.
        return glorot(nn.Sequential(nn.Flatten(), nn.Linear(self.dimensions, self.classes), nn.Sigmoid()))

    def encode(self, user: str, x: list[Any], y: list[Any]) -> Iterable[Record]:
        return [Record(user, vectors_of(x, self.dimensions), labels_of(y, self.classes))]

    def decode(self, rows: np.ndarray) -> tuple[list[Any], list[Any]]:
        inputs, labels = self.everything.take(rows)
        return inputs.tolist(), labels.tolist()

    @cached_property
    def corpus(self) -> Store:
        keys = ("tasks", "classes", "dimensions", "clusters", "seed")
        recipe = {key: getattr(self, key) for key in keys}
        generates = self.source == "raw" or (self.source == "auto" and not any(self.folder.glob("*/*.json")))
        return self.converted(recipe, self.read_raw()) if generates else self.from_files(recipe)

    def read_raw(self) -> Iterator[Record]:
        """Appendix A of LEAF's paper, with the draws in the order that gives its numbers."""
        sizes = np.minimum(np.random.RandomState(self.seed).lognormal(3, 2, self.tasks).astype(int) + 5, 1000)
        random, probabilities = np.random.RandomState(self.seed), self._probabilities
        clusters = len(probabilities)
        projection = random.normal(size=(self.dimensions + 1, self.classes, clusters))
        centres = [random.normal(random.normal(), size=clusters) for _ in range(clusters)]
        spread = np.arange(1, self.dimensions + 1) ** -0.6
        for task, size in enumerate(sizes):
            cluster = random.choice(clusters, p=probabilities)
            mean = random.normal(random.normal(), size=self.dimensions)
            x = mean + spread * random.normal(size=(size, self.dimensions))
            weights = projection @ random.normal(centres[cluster], 0.1)
            scores = weights[0] + x @ weights[1:] + random.normal(0, 0.1, (size, self.classes))
            group = f"cluster {cluster}" if clusters > 1 else ""
            yield Record(str(task), x.astype(np.float32), scores.argmax(axis=1).astype(np.int16), group)

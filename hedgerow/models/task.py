"""What a model is built and trained for, apart from where any samples are."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.devices import shared_copy
from hedgerow.common.spec import Component

from .calling import Part
from .objectives import Objective


class Samples(NamedTuple):
    inputs: Tensor
    """As stored, usually bytes. `Task.prepare` makes a batch of them fit for the model."""
    labels: Tensor

    def take(self, rows: np.ndarray | slice) -> "Samples":
        return Samples(self.inputs[rows], self.labels[rows])

    def to(self, device: torch.device) -> "Samples":
        return Samples(shared_copy(self.inputs, device), shared_copy(self.labels, device))


class Task(Component):
    """The shapes, the objective, the reference model, and how stored samples become its batches."""

    reads_as_released = False
    """The run has `data_version = 1`: Hedgerow 0.2.0 or earlier began it, and it must find the samples that it had."""
    freezes_statistics = False
    """A pretrained batch norm whose weights are frozen keeps its statistics too."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def class_count(self) -> int:
        return 10

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.class_count,)

    @cached_property
    def objective(self) -> Objective:
        return Objective()

    def blank(self, count: int) -> Samples:
        """Stand-ins with the shape of stored samples."""
        return Samples(torch.zeros(count, *self.input_shape), torch.zeros(count, dtype=torch.long))

    def batch(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """Stored samples as the model's inputs and the objective's targets."""
        return self.prepare(samples.inputs), self.objective.targets(samples.labels)

    def model(self) -> nn.Module:
        raise NotImplementedError

    def prepare(self, inputs: Tensor) -> Tensor:
        return inputs.float()

    def augment(self, inputs: Tensor, randoms: list[np.random.Generator]) -> Tensor:
        """Perturb prepared batches of shape (clients, batch, ...), each client's from its own stream."""
        return inputs

    def input_types(self) -> Sequence[torch.dtype]:
        """The types in which a user's model could be given the inputs, the likeliest first."""
        return (torch.float32,)

    def give_inputs_as(self, dtype: torch.dtype) -> None:
        """Choose one of `input_types`."""

    def suit_reference_model(self) -> None:
        """The model will be the data set's own."""

    def number_classes(self, outputs: int) -> bool:
        """Whether the labels can be, and now are, their own places among this many outputs of a user's model."""
        return False

    def input_parts(self) -> Sequence[Sequence[Part]]:
        """The ways in which a sample could be split into a model's arguments, the likeliest first. Empty is whole."""
        return [()]

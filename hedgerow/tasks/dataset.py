"""What every data set shares."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import platformdirs
import torch
from torch import Tensor, nn

from hedgerow.common.devices import shared_copy
from hedgerow.common.errors import InputError
from hedgerow.common.spec import Component, Registry
from hedgerow.models.calling import Part
from hedgerow.models.objectives import Objective

from .users import Users

Split = Literal["train", "validation", "test"]


class Samples(NamedTuple):
    inputs: Tensor
    """As stored, usually bytes. `Dataset.prepare` makes a batch of them fit for the model."""
    labels: Tensor

    def take(self, rows: np.ndarray | slice) -> "Samples":
        return Samples(self.inputs[rows], self.labels[rows])

    def to(self, device: torch.device) -> "Samples":
        return Samples(shared_copy(self.inputs, device), shared_copy(self.labels, device))


class Dataset(Component):
    """A task: its samples, how to scale them, and its reference model."""

    is_private: ClassVar[bool] = False
    """Its spec names a file or code, so a client loads it only on its own operator's word."""
    scores_users_apart: ClassVar[bool] = False
    stores_pixels: ClassVar[bool] = False
    """Its inputs are stored as values from 0 to 255."""

    # Neither is a parameter: a run sets them from its settings, before anything is read.
    reads_as_released = False
    """The run was begun by Hedgerow 0.2.0 or earlier, and must find the samples that it had."""
    is_dealt = False
    """The run deals the samples out, and has no use for natural clients."""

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

    def fetch(self) -> None:
        """Make sure that the files are on disk."""

    def load(self, split: Split) -> Samples:
        raise NotImplementedError

    def users(self, split: Split) -> tuple[Samples, Users]:
        """The natural clients, and the samples that their rows index."""
        raise InputError(f"{self.name} has no natural clients; choose partition iid or dirichlet")

    def people(self, split: Split) -> np.ndarray | None:
        """A number for each sample, if some belong together, as one person's do."""
        return None

    def samples_of(self, inputs: np.ndarray, labels: np.ndarray) -> Samples:
        """Samples from elsewhere, in `input_shape`, as this data set stores its own. Errors quote none of them."""
        if self.stores_pixels and not self.reads_as_released:
            inputs = as_pixels(inputs)
        stored = inputs if inputs.dtype == np.uint8 else inputs.astype(np.float32)
        return Samples(torch.from_numpy(np.ascontiguousarray(stored)), class_numbers(labels, self.class_count))

    def notes(self) -> dict[str, Any]:
        """What a user of the trained model must know, such as the classes. A resumed run must find the same."""
        return {}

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

    @cached_property
    def preparation(self) -> str:
        """A digest that must be the same wherever a copy of this data set is read, if it has one."""
        return ""

    def difference_from(self, preparation: str) -> str:
        """How this copy differs from the server's, whose `preparation` that is. It may quote the data."""
        return ""

    def schema_text(self) -> str | None:
        """For a table, the schema that a run keeps, so that it can predict."""
        return None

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


def as_pixels(inputs: np.ndarray) -> np.ndarray:
    """Floating-point pictures often run from 0 to 1."""
    if inputs.min() < 0 or inputs.max() > 255 or (1 < inputs.max() < 16 and (inputs % 1).any()):
        raise InputError("the data file's pixels must run from 0 to 255, or from 0 to 1, with no other scaling")
    return np.rint(inputs * 255.0).astype(np.uint8) if inputs.dtype.kind == "f" and inputs.max() <= 1 else inputs


def class_numbers(labels: np.ndarray, count: int) -> Tensor:
    if labels.dtype.kind == "U" or (labels < 0).any() or (labels % 1).any():
        raise InputError("the data file's labels must be class numbers from 0")
    if labels.max() >= count:
        raise InputError(f"the data file has a label beyond the federation's {count} classes")
    return torch.from_numpy(labels.astype(np.int64))


DATASETS = Registry[Dataset]("dataset")


def data_root() -> Path:
    return Path(os.environ.get("HEDGEROW_DATA") or platformdirs.user_cache_dir("hedgerow")).expanduser()

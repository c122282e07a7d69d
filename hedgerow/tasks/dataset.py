"""What every data set shares."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import platformdirs
import torch
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.common.spec import Registry
from hedgerow.models.objectives import Objective
from hedgerow.models.task import Samples, Task

from .description import Description, as_pixels, class_numbers
from .users import Users

Split = Literal["train", "validation", "test"]


class UnfitError(InputError):
    """This client cannot take part in this run. The message may go to the server, and `detail` may not."""

    def __init__(self, message: str, detail: object = None) -> None:
        super().__init__(message)
        self.detail = str(detail or message)


class ClientFile:
    """Samples that one party holds, which the run's data set prepares as it would its own."""

    path: Path
    needs_schema: ClassVar[bool] = False
    may_hold: ClassVar[tuple[str, ...]] = ()
    """The kinds of sample, "pictures" or "arrays", whose schema it can be read by."""
    held_out: np.ndarray | None = None
    """Which of its training samples it is scored on, if the server decides when those may be trained on."""

    def fitted_to(self, dataset: "Dataset") -> tuple[Samples, Samples]:
        """The training and test samples. Errors may reach the server, so they hold no sample and no path."""
        raise NotImplementedError

    def reader_for(self, dataset: "Dataset") -> "ClientFile":
        """Itself, unless this data set has the file read in another way."""
        return self

    def refresh(self, dataset: "Dataset") -> bool:
        """Take in what has changed on disk. Returns whether `fitted_to` now gives other samples."""
        return False


class Dataset(Task):
    """A task with a source of samples."""

    has_rows: ClassVar[bool] = True
    """Without them, the samples are in the clients' files alone."""
    is_schema: ClassVar[bool] = False
    """It is a description that was written for sites, whose files hold raw values and no test set."""
    is_private: ClassVar[bool] = False
    """Its spec names a file or code, so a client loads it only on its own operator's word."""
    scores_users_apart: ClassVar[bool] = False
    stores_pixels: ClassVar[bool] = False
    """Its inputs are stored as values from 0 to 255."""

    is_dealt = False
    """The run deals the samples out, and has no use for natural clients. It says so before anything is read."""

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

    def check_file(self, file: ClientFile | None) -> None:
        """Refuse a client's file of the wrong kind, or the lack of one."""
        if file and file.needs_schema:
            held = "pictures or arrays" if file.may_hold else "a table"
            raise UnfitError(f"this client has {held}, so the server needs --schema FILE, from `hedgerow schema`")

    def samples_of(self, inputs: np.ndarray, labels: np.ndarray) -> Samples:
        """Samples from elsewhere, in `input_shape`, as this data set stores its own. Errors quote none of them."""
        if self.stores_pixels and not self.reads_as_released:
            inputs = as_pixels(inputs)
        stored = inputs if inputs.dtype == np.uint8 else inputs.astype(np.float32)
        return Samples(torch.from_numpy(np.ascontiguousarray(stored)), class_numbers(labels, self.class_count))

    def notes(self) -> dict[str, Any]:
        """What a user of the trained model must know, such as the classes. A resumed run must find the same."""
        return {}

    @cached_property
    def preparation(self) -> str:
        """A digest that must be the same wherever a copy of this data set is read, if it has one."""
        return ""

    def difference_from(self, preparation: str) -> str:
        """How this copy differs from the server's, whose `preparation` that is. It may quote the data."""
        return ""

    def schema_text(self) -> str | None:
        """The schema that a run keeps, so that it can predict."""
        return None


class Described(Dataset):
    """A data set whose task is not written in code, but found in its rows or read from a schema."""

    hidden: int = 0
    """The width of the reference model's hidden layer. With none, it is a logistic or linear regression."""

    def describe(self) -> Description:
        raise NotImplementedError

    @cached_property
    def description(self) -> Description:
        return self.describe()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.description.shape

    @property
    def class_count(self) -> int:
        return self.description.outputs

    @cached_property
    def objective(self) -> Objective:
        return self.description.objective

    def model(self) -> nn.Module:
        return self.description.model(self.hidden)

    def prepare(self, inputs: Tensor) -> Tensor:
        return self.description.prepare(inputs)


DATASETS = Registry[Dataset]("dataset")


def data_root() -> Path:
    return Path(os.environ.get("HEDGEROW_DATA") or platformdirs.user_cache_dir("hedgerow")).expanduser()

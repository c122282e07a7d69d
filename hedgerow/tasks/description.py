"""A description of data: all that builds a model for it and prepares its samples, with no rows and no paths."""

import hashlib
import json
import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.limits import MAX_BYTES as MAX_BYTES
from hedgerow.common.limits import MAX_CLASSES as MAX_CLASSES
from hedgerow.models.objectives import Objective, Regression
from hedgerow.models.perceptron import perceptron
from hedgerow.models.task import Samples

_BLOCK = 2**16
"""How many values are scaled at a time, which saves a copy of them all in double precision."""


class Description(BaseModel):
    """Whoever holds the same description turns the same raw sample into the same input. It can be stored as JSON."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    shape: tuple[int, ...]
    classes: list[Any] | None = None
    """In the order of the model's outputs. Without them, a quantity is predicted."""
    target: tuple[float, float] = (0.0, 1.0)
    """What to subtract from that quantity, and what to divide it by."""
    scaling: list[Any] = [0.0, 1.0]
    """The same for the inputs: two numbers, or two arrays that broadcast to `shape`."""
    stored_as: Literal["float32", "uint8", "int64", "bool"] = "float32"
    """Floats are scaled once, and bytes a batch at a time. Token ids and masks reach the model as they are."""
    features: list[str] | None = None
    """The names of a table's inputs."""
    magnitude: float | None = None
    """The mean size of a raw value, which shows up samples in other units."""

    @property
    def outputs(self) -> int:
        return len(self.classes or [None])

    @property
    def objective(self) -> Objective:
        return Objective() if self.classes else Regression(*self.target)

    def model(self, hidden: int) -> nn.Module:
        return perceptron(math.prod(self.shape), *[hidden] * bool(hidden), self.outputs)

    def store(self, raw: np.ndarray) -> Tensor:
        if self.stored_as in ("int64", "bool"):
            raw = raw.astype(self.stored_as)
        elif not raw.dtype == self.stored_as == "uint8":
            # In the source's precision, so that a feature such as a timestamp keeps its differences.
            shift, scale = np.array(self.scaling)
            stored, rows = np.empty(raw.shape, np.float32), _BLOCK // max(math.prod(raw.shape[1:]), 1) + 1
            for start in range(0, len(raw), rows):
                stored[start : start + rows] = (raw[start : start + rows] - shift) / scale
            raw = stored
        return torch.from_numpy(np.ascontiguousarray(raw))

    def prepare(self, stored: Tensor) -> Tensor:
        if stored.dtype != torch.uint8:
            return stored
        shift, scale = self._scaling_on(stored.device)
        return (stored - shift) / scale

    @cached_property
    def _scaling_on(self) -> Callable[[torch.device], Tensor]:
        return cache(torch.tensor(self.scaling, dtype=torch.float32).to)

    def samples_of(self, inputs: np.ndarray, labels: np.ndarray) -> Samples:
        """Raw samples that were not there when the data was described. Errors quote none of them."""
        if self.stored_as in ("int64", "bool") and (inputs % 1).any():
            raise InputError("the data file has fractions, and the model takes whole numbers")
        if self.stored_as == "uint8" and len(self.shape) > 1:
            inputs = as_pixels(inputs)
        sizes = [] if self.magnitude is None else sorted([self.magnitude, magnitude_of(inputs)])
        if sizes and sizes[1] > 100 * sizes[0]:
            raise InputError("the data file's values differ a hundredfold from the data set's; give them in its units")
        return Samples(self.store(inputs), self._outcomes(labels))

    def _outcomes(self, labels: np.ndarray) -> Tensor:
        """Classes that have names may also be given by their places."""
        if not self.classes:
            if labels.dtype.kind == "U":
                raise InputError("the data file's labels must be numbers")
            return torch.from_numpy(labels.astype(float))
        if labels.dtype.kind != "U" and isinstance(self.classes[0], str):
            return class_numbers(labels, self.outputs)
        places = {name: place for place, name in enumerate(self.classes)}
        numbers = [places.get(label, places.get(str(label).casefold())) for label in labels.tolist()]
        if None in numbers:
            raise InputError("the data file has a label that is not among the federation's classes")
        return torch.tensor(numbers)

    def digest(self) -> str:
        """What two copies of the data must agree in."""
        shift, scale = np.reshape(self.scaling, (2, -1))
        if not self.classes:
            shift, scale = np.append(shift, self.target[0]), np.append(scale, self.target[1])
        # Rounded, since two machines may sum in different orders.
        numbers = (np.round([shift / scale, np.log(scale)], 3) + 0.0).astype("<f8").tobytes()
        if self.features:
            return hashlib.sha256(repr((self.features, self.classes or [])).encode() + numbers).hexdigest()
        return json.dumps([self.classes or [], self.shape, hashlib.sha256(numbers).hexdigest()])

    def difference_from(self, digest: str) -> str:
        """How this differs from the server's data, as far as its digest tells."""
        try:
            (classes, shape, _), own = json.loads(digest), {*(self.classes or [])}
            sides = {"only this client has": sorted(own - {*classes}), "only the server has": sorted({*classes} - own)}
        except (ValueError, TypeError, RecursionError):
            return ""
        if differences := [f"{who} {excerpt(names, 100)}" for who, names in sides.items() if names]:
            return f"has other classes than the server's data: {', and '.join(differences)}"
        if shape != list(self.shape):
            return f"has samples of shape {list(self.shape)}, and the server's have {excerpt(shape, 40)}"
        return "has other means or spreads than the server's data; give this client a copy of that"


def magnitude_of(inputs: np.ndarray) -> float:
    return float(np.abs(inputs[:: len(inputs) // 1000 + 1].astype(float)).mean())


def one_label_each(labels: np.ndarray, origin: object) -> np.ndarray:
    """A column of labels is flattened, and one-hot rows become class numbers."""
    if labels.ndim < 2 or labels.size == len(labels):
        return labels.reshape(-1)
    if (
        labels.ndim == 2
        and labels.dtype.kind in "fiub"
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(1) == 1).all()
    ):
        return labels.argmax(axis=1)
    raise InputError(
        f"{origin} has a label of shape {labels.shape[1:]} for each sample, and Hedgerow trains on one class or one "
        "quantity, whatever the loss. Keep one label; or, for several labels, masks or reconstructions, train in a "
        "Flower app of your own under `hedgerow.protect`"
    )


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

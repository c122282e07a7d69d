"""The data set of a run whose server has the schema of pictures or arrays."""

import json
import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.models.convolutional import Convolutional, Planes
from hedgerow.tasks.dataset import DATASETS, ClientFile, Described, Samples, Split, UnfitError
from hedgerow.tasks.description import Description
from hedgerow.tasks.tables.text import parse_json, require_size

from .schema import SampleSchema, class_places

MAX_SENT_BYTES = 2**18
MAX_WEIGHTS = 2**26
_HIDDEN, _LEAST_SIDE, _FEW = 64, 16, 5


class UnknownClassesError(InputError):
    """The message names none of them, as it may reach the server."""

    def __init__(self, labels: list[Any]) -> None:
        super().__init__("the data has a label that is not among the schema's classes")
        self.labels = labels


@DATASETS.register("devices")
class Devices(Described):
    """Each client's own pictures or arrays, read by one schema. `hedgerow server --schema FILE` chooses it."""

    has_rows, is_schema, freezes_statistics = False, True, True

    hidden: Annotated[int, Field(ge=0, le=4096)] | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """Asks for a perceptron. Without it, pictures get a convolutional network."""
    schema: str = ""
    """The schema itself and never a path, since clients are sent it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.schema.startswith("{"):
            raise InputError("to train on the devices' own data, run `hedgerow server --schema FILE`")
        self.parsed = SampleSchema.of(parse_json(self.schema, "the schema"), "the schema")
        self.spool: Any = None
        """Where a client's pictures are, if its stored inputs are only their numbers."""

    def describe(self) -> Description:
        return self.parsed.describe()

    def model(self) -> nn.Module:
        planes, width = Planes.of(self.input_shape), _HIDDEN if self.hidden is None else self.hidden
        if self.hidden is None and self.parsed.stored_as == "uint8" and planes and min(planes[1:3]) >= _LEAST_SIDE:
            return Convolutional(planes, self.class_count)
        if (math.prod(self.input_shape) + width) * (width or self.class_count) > MAX_WEIGHTS:
            raise InputError(f"the schema's model would have more than {MAX_WEIGHTS:,} weights")
        return self.description.model(width)

    def blank(self, count: int) -> Samples:
        inputs, labels = super().blank(count)
        return Samples(inputs.to(getattr(torch, self.parsed.stored_as)), labels)

    def prepare(self, inputs: Tensor) -> Tensor:
        return super().prepare(self.spool.read(inputs) if inputs.ndim == 1 else inputs)

    def samples_of(self, inputs: np.ndarray, labels: np.ndarray) -> Samples:
        """Classes match by name alone: a device that lacks some may number its own differently."""
        description = self.description
        if len(inputs) < _FEW:
            # Too few to tell their unit by.
            description = description.model_copy(update={"magnitude": None})
        if not description.classes:
            return description.samples_of(inputs, labels)
        if ((places := class_places(labels.tolist(), description.classes)) < 0).any():
            raise UnknownClassesError(np.unique(labels[places < 0]).tolist())
        return description.samples_of(inputs, places)

    def check_file(self, file: ClientFile | None) -> None:
        if not file or self.parsed.kind not in file.may_hold:
            wanted = "FOLDER" if self.parsed.kind == "pictures" else "FILE.npz"
            raise UnfitError(f"the server has a schema of {self.parsed.kind}, so this client needs --data {wanted}")

    def load(self, split: Split) -> Samples:
        raise InputError(
            "a schema has no samples: it is for `hedgerow server`, with evaluation = clients, and with --trusted-data "
            "if the rule needs samples. To simulate, use --dataset FOLDER/ or --dataset FILE.npz"
        )

    def notes(self) -> dict[str, Any]:
        (shift, scale), classes = self.description.scaling, self.description.classes
        target = dict(zip(("target_shift", "target_scale"), self.description.target, strict=True))
        return {"input_shift": shift, "input_scale": scale} | ({"classes": classes} if classes else target)

    def schema_text(self) -> str:
        return self.parsed.text()


def devices_spec(schema: SampleSchema, parameters: str = "") -> str:
    # With no equals sign in it, no part of the JSON can be taken for another parameter.
    text = json.dumps(schema.values(), separators=(",", ":"), ensure_ascii=False).replace("=", "\\u003d")
    require_size("the schema", len(text.encode()), MAX_SENT_BYTES)
    return f"devices:{parameters + ',' if parameters else ''}schema={text}"

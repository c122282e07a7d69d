"""Predictions for pictures and arrays."""

import logging
import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from pandas import DataFrame
from torch import Tensor, nn

from hedgerow.common.errors import InputError, excerpt
from hedgerow.models.objectives import Regression
from hedgerow.tasks import Dataset
from hedgerow.tasks.own.arrays import labelled_arrays
from hedgerow.tasks.own.pixels import try_pictures
from hedgerow.tasks.sample_files import class_names, fitted_arrays, pictures_to_read

log = logging.getLogger(__name__)

PREDICTION = "prediction"
_PICTURES, _VALUES = 32, 2**19


def of_pictures(source: Path, task: Dataset, model: nn.Module) -> DataFrame:
    """A row for each picture. One that cannot be read has no prediction."""
    paths, rows, outputs = pictures_to_read(source, task), list[Path](), []
    pictures = try_pictures(paths, task.input_shape, as_released=task.reads_as_released)
    while some := list(islice(pictures, _PICTURES)):
        for error in (pixels for _, pixels in some if isinstance(pixels, InputError)):
            log.warning("%s. It has no prediction.", excerpt(error, 400))
        if read := {path: pixels for path, pixels in some if isinstance(pixels, np.ndarray)}:
            rows += read
            outputs.append(_outputs(model, task, torch.from_numpy(np.stack(list(read.values())))))
    if not rows:
        raise InputError(f"no picture in {source} can be read")
    result = _frame(torch.cat(outputs), task, rows).set_axis(rows).reindex(paths).reset_index(drop=True)
    result.insert(0, "file", [path.relative_to(source).as_posix() if path != source else path.name for path in paths])
    return result


def of_arrays(arrays: dict[str, np.ndarray], origin: Path, task: Dataset, model: nn.Module) -> DataFrame:
    """A row for each sample of x, in order."""
    inputs = fitted_arrays(labelled_arrays(arrays, origin, needs_labels=False)[0], None, task).inputs
    batches = inputs.split(max(_VALUES // math.prod(task.input_shape), 1))
    return _frame(torch.cat([_outputs(model, task, batch) for batch in batches]), task, range(len(inputs)))


@torch.no_grad()
def _outputs(model: nn.Module, task: Dataset, stored: Tensor) -> Tensor:
    return model(task.prepare(stored)).double()


def _frame(outputs: Tensor, task: Dataset, names: Sequence[object]) -> DataFrame:
    if not (finite := outputs.isfinite().all(dim=1).numpy()).all():
        raise InputError(f"the model's output is not finite for sample {names[int(finite.argmin())]}")
    if isinstance(units := task.objective, Regression):
        return DataFrame({PREDICTION: outputs[:, 0].numpy() * units.scale + units.mean})
    return with_probabilities(outputs, class_names(task))


def with_probabilities(outputs: Tensor, classes: list[str], values: np.ndarray | None = None) -> DataFrame:
    """`values` stand for the classes in the column of predictions."""
    shares = DataFrame(outputs.softmax(dim=1).numpy(), columns=[f"probability_{text}" for text in classes])
    shares.insert(
        0, PREDICTION, (np.array(classes, object) if values is None else values)[outputs.argmax(dim=1).numpy()]
    )
    return shares

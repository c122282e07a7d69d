"""A run or a protected strategy, and samples in any form, as the `Subject` that is examined."""

import copy
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pandas import DataFrame
from torch import Tensor, nn

from hedgerow.aggregation.evidence import Evidence
from hedgerow.common.errors import InputError, excerpt
from hedgerow.models.calling import outputs_hook
from hedgerow.models.task import Samples
from hedgerow.runs.checkpoint import Checkpoint
from hedgerow.runs.records import CHECKPOINT, CONFIG
from hedgerow.strategies.state import entries_under
from hedgerow.study.prediction import Predictor
from hedgerow.tasks.description import class_numbers
from hedgerow.tasks.own.arrays import labelled_arrays
from hedgerow.tasks.sample_files import Read, class_names, fitted_arrays, read_samples
from hedgerow.tasks.tables.spelling import whole_number

from .subject import Client, Subject


class Opened:
    def __init__(self, source: Any, trusted: Any, model: Any) -> None:
        evidence, self.run, self.task = Evidence(), None, None
        # A `Run` is known by its attributes, since its module imports this one.
        if isinstance(directory := getattr(source, "directory", source), str | os.PathLike):
            if not Path(directory, CONFIG).exists():
                raise InputError(f"{directory} is not a run: it has no {CONFIG}")
            predictor = Predictor(Path(directory), getattr(source, "_model", None) if model is None else model)
            self.run, self.task, network = predictor.run, predictor.task, predictor.network()
            if not (classes := _typed(class_names(self.task))):
                raise InputError(f"{self.run} predicts a quantity, and only a classifier's backdoors can be examined")
            if (path := self.run / CHECKPOINT).exists():
                path.open("rb").close()  # A checkpoint that is another user's is not a damaged one.
                evidence.restore(entries_under("evidence.", Checkpoint.read(path).strategy))
            samples = self.read(trusted).samples
        else:
            if not (isinstance(source, Mapping) or hasattr(source, "protection")):
                raise InputError(f"give a run, a protected strategy or its state, not a {type(source).__name__}")
            state = source if isinstance(source, Mapping) else source.protection.saved()
            evidence.restore(entries_under("defence.evidence.", state))
            network, samples, classes = _of_an_app(model, self.read(trusted).samples)
        self.subject = Subject(network, samples, classes, evidence)

    def read(self, source: Any, needs_labels: bool = True) -> Read:
        """As the model takes them. A run prepares raw samples as it did its own, and an app's come prepared."""
        if isinstance(source, DataFrame):
            with tempfile.TemporaryDirectory() as folder:
                source.to_csv(path := Path(folder, "DataFrame.csv"), index=False)
                return self.read(path, needs_labels)
        if isinstance(source, str | os.PathLike):
            if not self.task:
                raise InputError("a Flower app prepares its own samples, so give them as tensors: (inputs, labels)")
            read = read_samples(os.fspath(source), self.task, needs_labels)
        else:
            parts = source if isinstance(source, tuple) else (source,)
            arrays = {k: np.asarray(v.detach().cpu() if isinstance(v, Tensor) else v) for k, v in zip("xy", parts)}  # noqa: B905
            inputs, labels = labelled_arrays(arrays, Path("the samples"), needs_labels=needs_labels or "y" in arrays)
            if not self.task:
                numbers = class_numbers(np.zeros(len(inputs)) if labels is None else labels, 2**31)
                given = torch.tensor(inputs)
                return Read(Samples(given.float() if given.is_floating_point() else given, numbers), labels is not None)
            read = Read(fitted_arrays(inputs, labels, self.task), labels is not None)
        if not len(read.samples.labels):
            raise InputError(f"{excerpt(source)} holds no samples")
        return read._replace(samples=Samples(self.task.prepare(read.samples.inputs), read.samples.labels))


def _of_an_app(model: Any, samples: Samples) -> tuple[nn.Module, Samples, list[Client]]:
    if not isinstance(model, nn.Module):
        raise InputError("a Flower app's model is its own, so pass the module with its trained weights as model=")
    network = copy.deepcopy(model).cpu().float().eval()
    try:
        with torch.no_grad():
            count = network(samples.inputs[:2]).shape[1]
    except Exception as error:  # The user's own code can raise anything.
        raise InputError(f"the model gives no score for each class on the samples: {excerpt(error)}") from error
    if count < 2 or samples.labels.max() >= count:
        raise InputError(f"the model must score two classes or more, and every label, but it scores {count}")
    network.register_forward_hook(outputs_hook(network, samples.inputs[:2], (count,)))
    return network, samples, list(range(count))


def _typed(names: list[str]) -> list[Client]:
    """Classes that are numbers compare equal to the user's own labels."""
    numbers = [number for name in names if (number := whole_number(name)) is not None and str(number) == name]
    return [*numbers] if len(numbers) == len(names) else [*names]

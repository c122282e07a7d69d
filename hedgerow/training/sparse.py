"""Plain SGD for a perceptron on a CPU, skipping the zeros in its inputs and those that ReLU and dropout make."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hedgerow.tasks import Dataset, Samples

from . import sparse_kernels as kernels
from .dense import DenseDescent
from .dropout import draws, dropped_below
from .sparse_kernels import BLOCK_ROWS, ENTRY, NARROW, WIDE, Layer, Sparse

_COMPRESSED_AT_ONCE = 2**22


class SparseSGD:
    """Trains one client at a time, in a copy of the weights that is laid out for the kernels."""

    def __init__(self, dense: DenseDescent, dataset: Dataset, samples: Samples) -> None:
        self._layout, self._plain, self._dataset, self._samples = dense.layout, dense.plain_layers, dataset, samples
        self._layers: tuple[Layer, ...] = ()

    def descend(
        self,
        weights: Tensor,
        batches: Iterable[np.ndarray],
        altered: Callable[[np.ndarray], tuple[Tensor, Tensor]] | None,
        random: np.random.Generator,
        rate: float,
        loss_limit: float,
        out: Tensor,
    ) -> float:
        """Write new weights minus old, and return the mean loss. `altered` gives a batch that differs from its rows."""
        batches, losses = list(batches), []
        self._make_room(max(map(len, batches)))
        for layer in self._layers:
            # The padding too, where a client that diverged leaves NaN.
            layer.weights.fill(0)
        for panel, own in self._pairs(weights):
            panel.copy_(own)
        for rows in batches:
            if altered:
                inputs, labels = altered(rows)
                batch = _compressed(inputs), labels.numpy().copy()
            else:
                (starts, stops, entries), labels = self._prepared
                batch = Sparse(starts[rows], stops[rows], entries), labels[rows]
            drawn = tuple(draws(random, len(rows) * layer.width * (layer.scale != 1)) for layer in self._layers)
            losses.append(kernels.step(self._layers, *batch, drawn, float(rate), float(loss_limit)))
        for panel, own in self._pairs(out):
            own.copy_(panel)
        out.sub_(weights)
        if loss_limit and not np.isfinite(losses[0]):
            # A model that arrives blown up must fail here too, or the server would not see it diverge.
            out.fill_(torch.nan)
        return sum(losses) / len(losses)

    @cached_property
    def _prepared(self) -> tuple[Sparse, np.ndarray]:
        count = len(self._samples.labels)
        size = max(_COMPRESSED_AT_ONCE // self._layers[0].weights.shape[1], 1)
        pieces, labels = [], []
        for first in range(0, count, size):
            inputs, own = self._dataset.batch(self._samples.take(np.arange(first, min(first + size, count))))
            pieces.append(_compressed(inputs))
            labels.append(own.numpy())
        lengths = np.concatenate([piece.stops - piece.starts for piece in pieces])
        stops, entries = lengths.cumsum(), np.concatenate([piece.entries for piece in pieces])
        return Sparse(stops - lengths, stops, entries), np.concatenate(labels)

    def _make_room(self, samples: int) -> None:
        if self._layers and samples <= self._layers[0].outputs.shape[1]:
            return
        samples += -samples % BLOCK_ROWS
        shapes = {slot.key: slot.shape for slot in self._layout.slots}
        layers = []
        for layer in self._plain:
            (width, inputs), p = shapes[layer.weight], layer.dropout
            dense = ((inputs // WIDE + 1) * WIDE, width), (samples, width), (samples, width)
            room = *(_panels(*shape) for shape in dense), _room(inputs + 1, samples)
            layers.append(Layer._make([*room, width, dropped_below(p), 1 / (1 - p) if p < 1 else 0.0]))
        self._layers = tuple(layers)

    def _pairs(self, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of the kernels' weights and of the flat vector."""
        views = self._layout.views(vector)
        for names, layer in zip(self._plain, self._layers, strict=True):
            weights, biases = (views[key].split(layer.weights.shape[2]) for key in (names.weight, names.bias))
            for panel, weight, bias in zip(torch.from_numpy(layer.weights), weights, biases, strict=True):
                yield panel[: weight.shape[1], : len(bias)], weight.T
                yield panel[weight.shape[1], : len(bias)], bias


def _panels(rows: int, columns: int) -> np.ndarray:
    lanes = NARROW if columns <= 2 * NARROW else WIDE
    # PyTorch's memory starts on a cache line, and NumPy's does not.
    return torch.zeros(-(-columns // lanes), rows, lanes, dtype=torch.float32).numpy()


def _room(rows: int, longest: int) -> Sparse:
    # The odd stride keeps the rows from sharing cache sets.
    starts = np.arange(rows, dtype=np.int64) * (stride := longest | 1)
    return Sparse(starts, starts.copy(), np.zeros(rows * stride, ENTRY))


def _compressed(inputs: Tensor) -> Sparse:
    rows = inputs.flatten(1).float().contiguous().numpy()
    entries = np.empty(rows.size + len(rows), ENTRY)
    stops = kernels.compress(rows, entries)
    return Sparse(np.append(0, stops[:-1]), stops, entries[: stops[-1]])

"""Compiled loops behind `sparse`. A product takes a layer's nonzero inputs one at a time.

A dense matrix is held as (panels, rows, columns of a panel), so that one panel stays in the cache and a row of it fits
the registers. A sparse row is a run of entries. A layer's last input is a constant 1, which meets its bias.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from .sparse_rows import block, gather, prefetch, scatter

WIDE, NARROW = 64, 16
BLOCK_ROWS = 8
ENTRY = np.dtype([("index", np.uint32), ("value", np.float32)])
# An error this far below its batch's largest would be lost when float32 adds the two.
_NEGLIGIBLE = 2.0**-24

_compiled = njit(cache=True, nogil=True, error_model="numpy")


class Sparse(NamedTuple):
    """Row i is entries[starts[i]:stops[i]]."""

    starts: np.ndarray
    stops: np.ndarray
    entries: np.ndarray


class Layer(NamedTuple):
    """A linear layer's weights, and the room that a step needs for it."""

    weights: np.ndarray
    """A row for each input, one for the bias, and then padding to a multiple of WIDE."""
    outputs: np.ndarray
    """A row for each sample, and then padding to a multiple of BLOCK_ROWS. So has `errors`."""
    errors: np.ndarray
    inputs: Sparse
    """A row for each input, indexed by sample."""
    width: int
    dropped_below: int
    scale: float


_gather_wide, _gather_narrow, _scatter_wide = gather(WIDE), gather(NARROW), scatter(WIDE)
_add_block = block(BLOCK_ROWS, NARROW)


@_compiled
def _add_product(left: Sparse, right: np.ndarray, out: np.ndarray, dots: Any) -> None:
    """out += left @ right. `dots` is as for `gather`."""
    starts, stops, entries = left
    rows = np.flatnonzero(stops > starts)
    for place in range(len(right)):
        panel, target = right[place], out[place]
        for row in rows:
            if place == 0 and row + 2 < len(starts):
                # A batch's rows lie all over the training set.
                for ahead in range(starts[row + 2], stops[row + 2], 8):
                    prefetch(entries, ahead)
            if panel.shape[1] == WIDE:
                _gather_wide(entries, starts[row], stops[row], target, row, panel, dots)
            else:
                _gather_narrow(entries, starts[row], stops[row], target, row, panel, dots)


@njit(inline="always")
def _append_nonzero(values: np.ndarray, first: int, entries: np.ndarray, stop: int) -> int:
    # Zeros are written and then overwritten, since no branch could predict them.
    for index in range(len(values)):
        entry = entries[np.uint64(stop)]
        entry["index"], entry["value"] = first + index, values[index]
        stop += values[index] != 0
    return stop


@njit(inline="always")
def _append_one(index: int, entries: np.ndarray, stop: int) -> int:
    entries[stop]["index"], entries[stop]["value"] = index, 1
    return stop + 1


@_compiled
def compress(inputs: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Write each row's entries, and return where they stop."""
    stops, stop = np.empty(len(inputs), np.int64), 0
    for row in range(len(inputs)):
        stop = stops[row] = _append_one(inputs.shape[1], entries, _append_nonzero(inputs[row], 0, entries, stop))
    return stops


@_compiled
def _activate(layer: Layer, draws: np.ndarray, samples: int) -> None:
    least, scale, lanes = np.uint16(layer.dropped_below), np.float32(layer.scale), layer.outputs.shape[2]
    for panel in range(len(layer.outputs)):
        count = min(lanes, layer.width - panel * lanes)
        for sample in range(samples):
            own = layer.outputs[panel, sample]
            for k in range(count):
                # Written so that NaN passes, as it does through PyTorch's ReLU.
                own[k] = np.float32(0) if own[k] <= 0 else own[k] * scale
            if len(draws):
                drawn = draws[sample * layer.width + panel * lanes :]
                for k in range(count):
                    own[k] = own[k] if drawn[k] >= least else np.float32(0)


@_compiled
def _forward_wide(layer: Layer, below: Layer, samples: int) -> None:
    (starts, stops, entries), lanes, stop = layer.inputs, below.outputs.shape[2], 0
    for row in range(below.width):
        starts[row] = stop
        stop = stops[row] = _append_nonzero(below.outputs[row // lanes, :samples, row % lanes], 0, entries, stop)
    starts[-1], stops[-1] = stop, _append_nonzero(np.ones(samples, np.float32), 0, entries, stop)
    for panel in range(len(layer.weights)):
        weights, outputs = layer.weights[panel], layer.outputs[panel]
        outputs.fill(0)
        for row in range(len(starts)):
            _scatter_wide(entries, starts[row], stops[row], weights, row, outputs)


@_compiled
def _back_wide(layer: Layer, below: Layer, has_error: np.ndarray) -> None:
    (starts, stops, entries), stop = layer.inputs, 0
    # Keep only the entries of samples that have an error.
    for row in range(len(starts)):
        own, starts[row] = entries[starts[row] : stops[row]], stop
        for k in range(len(own)):
            entries[np.uint64(stop)] = own[k]
            stop += has_error[own[k]["index"]]
        stops[row] = stop
    # The layer below needs an error only where it was active, which is at these entries.
    dots = np.zeros(stop, np.float32)
    _add_product(layer.inputs, layer.errors, layer.weights, dots)
    below.errors.fill(0)
    lanes, scale = below.errors.shape[2], np.float32(below.scale)
    for row in range(below.width):
        own, source = entries[starts[row] : stops[row]], dots[starts[row] : stops[row]]
        target = below.errors[row // lanes, :, row % lanes]
        for k in range(len(own)):
            target[own[k]["index"]] = source[k] * scale


@_compiled
def _add_dense_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out += left @ right, in whole blocks."""
    for row in range(0, len(left), BLOCK_ROWS):
        for column in range(0, out.shape[1], NARROW):
            _add_block(left, right, out, row, column)


@_compiled
def _forward_narrow(layer: Layer, below: Layer, samples: int) -> None:
    """With so few outputs, a dense product costs less than finding the zeros."""
    lanes = below.outputs.shape[2]
    for panel in range(len(layer.weights)):
        weights, outputs = layer.weights[panel], layer.outputs[panel]
        for sample in range(samples):
            for k in range(NARROW):
                outputs[sample, k] = weights[below.width, k]
        # Where a part of the weights reaches the bias or the padding, the outputs below are zero.
        for part in range(len(below.outputs)):
            _add_dense_product(below.outputs[part][:samples], weights[part * lanes :], outputs)


@_compiled
def _back_narrow(layer: Layer, below: Layer, samples: int) -> None:
    lanes, scale = below.outputs.shape[2], np.float32(below.scale)
    for part in range(len(below.outputs)):
        inputs, passed = below.outputs[part][:samples], below.errors[part]
        passed.fill(0)
        for panel in range(len(layer.weights)):
            errors, own = layer.errors[panel][:samples], layer.weights[panel][part * lanes : (part + 1) * lanes]
            count = min(NARROW, layer.width - panel * NARROW)
            _add_dense_product(errors[:, :count], own.T[:count].copy(), passed)
            _add_dense_product(inputs.T, errors, own)
        active, passed = inputs.reshape(-1), passed.reshape(-1)
        for k in range(len(active)):
            passed[k] = passed[k] * scale if active[k] != 0 else np.float32(0)
    for panel in range(len(layer.weights)):
        total = np.zeros(NARROW, np.float32)
        for sample in range(samples):
            for k in range(NARROW):
                total[k] += layer.errors[panel, sample, k]
        layer.weights[panel, below.width] += total


@_compiled
def _back_first(layer: Layer, batch: Sparse, has_error: np.ndarray) -> None:
    starts, stops, entries = layer.inputs
    stops[:] = starts
    for sample in np.flatnonzero(has_error):
        own = batch.entries[batch.starts[sample] : batch.stops[sample]]
        for k in range(len(own)):
            row = own[k]["index"]
            entry = entries[np.uint64(stops[row])]
            entry["index"], entry["value"] = sample, own[k]["value"]
            stops[row] += 1
    _add_product(layer.inputs, layer.errors, layer.weights, None)


@_compiled
def _cross_entropy(layer: Layer, labels: np.ndarray, rate: float) -> tuple[float, np.ndarray]:
    """Set the last layer's errors, times the rate. Returns the mean loss, and whether each sample has an error."""
    samples, lanes, loss = len(labels), layer.outputs.shape[2], 0.0
    errors, steepest = np.empty((samples, layer.width), np.float32), np.float32(0)
    panels, places = np.divmod(np.arange(layer.width, dtype=np.uint64), np.uint64(lanes))
    for sample in range(samples):
        row, label = errors[sample], labels[sample]
        if not 0 <= label < layer.width:
            raise IndexError("a label is not one of the model's classes")
        largest, total = np.float32(-np.inf), np.float32(0)
        for k in range(len(row)):
            row[k] = layer.outputs[panels[k], sample, places[k]]
            largest = max(largest, row[k])
        loss += largest - row[label]
        for k in range(len(row)):
            row[k] = np.exp(row[k] - largest)
            total += row[k]
        loss += np.log(total)
        for k in range(len(row)):
            row[k] = np.float32(k == label) - row[k] / total
            steepest = max(steepest, abs(row[k]))
    floor, factor, has_error = steepest * _NEGLIGIBLE, np.float32(rate / samples), np.zeros(samples, np.bool_)
    for sample in range(samples):
        for k, error in enumerate(errors[sample]):
            error = np.float32(0) if abs(error) < floor else error * factor
            layer.errors[panels[k], sample, places[k]] = error
            has_error[sample] |= error != 0
    return loss / samples, has_error


@_compiled
def step(
    layers: tuple[Layer, ...],
    batch: Sparse,
    labels: np.ndarray,
    draws: tuple[np.ndarray, ...],
    rate: float,
    loss_limit: float,
) -> float:
    """One step of SGD, in place, unless the loss is past its limit. Returns the loss."""
    layers[0].outputs.fill(0)
    _add_product(batch, layers[0].weights, layers[0].outputs, None)
    for depth in range(1, len(layers)):
        layer, below = layers[depth], layers[depth - 1]
        _activate(below, draws[depth - 1], len(labels))
        if layer.outputs.shape[2] == WIDE:
            _forward_wide(layer, below, len(labels))
        else:
            _forward_narrow(layer, below, len(labels))
    loss, has_error = _cross_entropy(layers[-1], labels, rate)
    if loss_limit and not loss <= loss_limit:
        return loss
    for depth in range(len(layers) - 1, 0, -1):
        if layers[depth].outputs.shape[2] == WIDE:
            _back_wide(layers[depth], layers[depth - 1], has_error)
        else:
            _back_narrow(layers[depth], layers[depth - 1], len(labels))
    _back_first(layers[0], batch, has_error)
    return loss

"""Compiled loops behind `sparse`. Every product in them has a sparse left side and a dense right one.

A dense matrix is held as (panels, rows, columns of a panel), so that one panel stays in the cache and a row of it fits
the registers. A sparse row is a run of entries, which ends with a constant 1 if it is to meet a bias.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

WIDE, NARROW = 64, 16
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
    """A row for each input, and then one for the bias."""
    transposed: np.ndarray
    """A row for each output. The first layer needs none."""
    outputs: np.ndarray
    errors: np.ndarray
    active: Sparse
    """The outputs that passed the ReLU and the dropout."""
    active_errors: Sparse
    inputs_by_column: Sparse
    width: int
    dropped_below: int
    scale: float


def _row_product(lanes: int) -> Any:
    """Numba would keep a row's sums in memory. As one LLVM vector they stay in registers, on any processor."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        entries, start, stop, panel, out, row = arguments
        entries, panel, out = (
            context.make_array(signature.args[place])(context, builder, array).data
            for place, array in ((0, entries), (3, panel), (4, out))
        )
        single, word = ir.FloatType(), ir.IntType(32)
        vector, entry = ir.VectorType(single, lanes), ir.LiteralStructType([word, single])
        entries, panel = builder.bitcast(entries, entry.as_pointer()), builder.bitcast(panel, vector.as_pointer())
        target = builder.gep(builder.bitcast(out, vector.as_pointer()), [row])
        # From zero: small terms added one by one to a weight would be rounded away.
        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, stop, start) as loop:
            index, value = (builder.load(builder.gep(entries, [loop.index, word(field)])) for field in (0, 1))
            first = builder.insert_element(vector(None), value, word(0))
            factor = builder.shuffle_vector(first, first, ir.VectorType(word, lanes)(None))
            other = builder.load(builder.gep(panel, [builder.zext(index, start.type)]), align=4)
            term = builder.fmul(factor, other, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        builder.store(builder.fadd(builder.load(target, align=4), builder.load(total)), target, align=4)

    def typed(_: Any, entries: Any, start: Any, stop: Any, panel: Any, out: Any, row: Any) -> Any:
        return types.void(entries, types.intp, types.intp, panel, out, types.intp), emit

    return intrinsic(typed)


_add_wide_row, _add_narrow_row = _row_product(WIDE), _row_product(NARROW)


@_compiled
def _add_product(left: Sparse, right: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
    """out[rows] += left[rows] @ right"""
    starts, stops, entries = left
    for place in range(len(right)):
        panel, target = right[place], out[place]
        for row in rows:
            if panel.shape[1] == WIDE:
                _add_wide_row(entries, starts[row], stops[row], panel, target, row)
            else:
                _add_narrow_row(entries, starts[row], stops[row], panel, target, row)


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
    outputs, (starts, stops, entries), width = layer.outputs, layer.active, layer.width
    lanes, least, scale, stop = outputs.shape[2], np.uint16(layer.dropped_below), np.float32(layer.scale), 0
    values = np.empty(width, np.float32)
    for sample in range(samples):
        for panel in range(len(outputs)):
            own, target = outputs[panel, sample], values[panel * lanes : (panel + 1) * lanes]
            for k in range(len(target)):
                # Written so that NaN passes, as it does through PyTorch's ReLU.
                target[k] = np.float32(0) if own[k] <= 0 else own[k] * scale
        if len(draws):
            drawn = draws[sample * width :]
            for k in range(width):
                values[k] = values[k] if drawn[k] >= least else np.float32(0)
        starts[sample] = stop
        stop = stops[sample] = _append_one(width, entries, _append_nonzero(values, 0, entries, stop))


@_compiled
def _cross_entropy(layer: Layer, labels: np.ndarray, rate: float) -> tuple[float, np.ndarray]:
    """Set the last layer's errors, times the rate. Returns the mean loss, and the samples that have an error."""
    samples, lanes, loss = len(labels), layer.outputs.shape[2], 0.0
    errors = np.empty((samples, layer.width), np.float32)
    for sample in range(samples):
        row, label = errors[sample], labels[sample]
        if not 0 <= label < layer.width:
            raise IndexError("a label is not one of the model's classes")
        largest, total = np.float32(-np.inf), np.float32(0)
        for k in range(len(row)):
            row[k] = layer.outputs[k // lanes, sample, k % lanes]
            largest = max(largest, row[k])
        loss += largest - row[label]
        for k in range(len(row)):
            row[k] = np.exp(row[k] - largest)
            total += row[k]
        loss += np.log(total)
        for k in range(len(row)):
            row[k] = np.float32(k == label) - row[k] / total
    floor, factor = np.abs(errors).max() * _NEGLIGIBLE, np.float32(rate / samples)
    (starts, stops, entries), stop = layer.active_errors, 0
    for sample in range(samples):
        row = errors[sample]
        for k in range(len(row)):
            row[k] = np.float32(0) if abs(row[k]) < floor else row[k] * factor
            layer.errors[k // lanes, sample, k % lanes] = row[k]
        starts[sample] = stop
        stop = stops[sample] = _append_nonzero(row, 0, entries, stop)
    return loss / samples, np.flatnonzero(stops[:samples] > starts[:samples])


@_compiled
def _transpose(layer: Layer, inputs: int) -> None:
    lanes, input_lanes = layer.weights.shape[2], layer.transposed.shape[2]
    for first in range(0, inputs, input_lanes):
        for output in range(layer.width):
            source = layer.weights[output // lanes, first:, output % lanes]
            target = layer.transposed[first // input_lanes, output]
            for k in range(min(input_lanes, inputs - first)):
                target[k] = source[k]


@_compiled
def _pass_back(layer: Layer, below: Layer, samples: np.ndarray) -> None:
    _transpose(layer, below.width)
    # The outputs are spent once their entries exist.
    raw, errors, scale = below.outputs, below.errors, np.float32(below.scale)
    raw.fill(0)
    errors.fill(0)
    _add_product(layer.active_errors, layer.transposed, raw, samples)
    (starts, stops, entries), passed = below.active, below.active_errors
    shift, mask = np.uint64(np.log2(raw.shape[2])), np.uint64(raw.shape[2] - 1)
    for sample in samples:
        start, stop = starts[sample], stops[sample] - 1
        passed.starts[sample], passed.stops[sample] = start, stop
        own, target = entries[start:stop], passed.entries[start:stop]
        for k in range(len(own)):
            index = np.uint64(own[k]["index"])
            place = index >> shift, np.uint64(sample), index & mask
            errors[place] = target[k]["value"] = raw[place] * scale
            target[k]["index"] = index


@_compiled
def _update(layer: Layer, inputs: Sparse, samples: np.ndarray) -> None:
    starts, stops, entries = layer.inputs_by_column
    stops[:] = starts
    for sample in samples:
        own = inputs.entries[inputs.starts[sample] : inputs.stops[sample]]
        for k in range(len(own)):
            column = own[k]["index"]
            entry = entries[np.uint64(stops[column])]
            entry["index"], entry["value"] = sample, own[k]["value"]
            stops[column] += 1
    _add_product(layer.inputs_by_column, layer.errors, layer.weights, np.flatnonzero(stops > starts))


@_compiled
def step(
    layers: tuple[Layer, ...],
    inputs: Sparse,
    labels: np.ndarray,
    draws: tuple[np.ndarray, ...],
    rate: float,
    loss_limit: float,
) -> float:
    """One step of SGD, in place, unless the loss is past its limit. Returns the loss."""
    samples = np.arange(len(labels))
    for depth in range(len(layers)):
        layer = layers[depth]
        layer.outputs.fill(0)
        _add_product(layers[depth - 1].active if depth else inputs, layer.weights, layer.outputs, samples)
        if depth < len(layers) - 1:
            _activate(layer, draws[depth], len(labels))
    loss, samples = _cross_entropy(layers[-1], labels, rate)
    if loss_limit and not loss <= loss_limit:
        return loss
    for depth in range(len(layers) - 1, -1, -1):
        if depth:
            _pass_back(layers[depth], layers[depth - 1], samples)
        _update(layers[depth], layers[depth - 1].active if depth else inputs, samples)
    return loss

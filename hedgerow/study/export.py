"""A run as one ONNX file that takes raw samples: a table's own columns, pictures or arrays."""

import io
import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from hedgerow.common.errors import InputError, excerpt
from hedgerow.tasks.sample_files import class_names
from hedgerow.tasks.tables.schema import Category, Schema, width

from .prediction import Predictor
from .sample_export import OWN, PreparedSamples, example_of, sample_input
from .sample_prediction import PREDICTION

_OPSET, _ML_OPSET = 18, 2
_UNKNOWN = -1
_PLAIN_LAYERS = (nn.Sequential, nn.Flatten, nn.Linear, nn.ReLU, nn.Dropout)


class _Prepared(nn.Module):
    """The model, on a row with a number for each column: its value, NaN, or the place of its category."""

    def __init__(self, model: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.model, self.label, columns = model, schema.label, schema.columns
        features = [(number, place, c) for number, c in enumerate(columns) for place in range(width(c))]
        self.source = torch.tensor([number for number, _, _ in features])
        self.place = torch.tensor([place for _, place, _ in features]).double()
        self.unfolds = torch.tensor([column.type == "category" for _, _, column in features])
        fills = [0 if c.type == "category" else c.shift if c.fill is None else c.fill for _, _, c in features]
        self.fill = torch.tensor(fills, dtype=torch.float64)
        self.shift, self.scale = map(torch.tensor, schema.scaling)

    def forward(self, cells: Tensor) -> Tensor:
        cells = cells.index_select(1, self.source)
        filled = torch.where(cells != cells, self.fill, cells)
        features = torch.where(self.unfolds, (cells == self.place).double(), filled)
        outputs = self.model(((features - self.shift) / self.scale).float())
        if self.label.classes:
            return outputs.softmax(dim=1)
        return outputs.reshape(-1).double() * torch.tensor(self.label.scale, dtype=torch.float64) + torch.tensor(
            self.label.shift, dtype=torch.float64
        )


def to_onnx(predictor: Predictor) -> bytes:
    if not predictor.is_tabular:
        task = predictor.task
        exported = _export(PreparedSamples(predictor.network(), task).eval(), example_of(task))
        taken, nodes = sample_input(task, exported.graph.input[0])
        return _finished(exported, [taken], nodes, class_names(task), task.schema_text())
    schema = predictor.schema()
    classes = schema.label.classes
    outputs = [PREDICTION, "probabilities"] if classes else [PREDICTION]
    for name in {column.name for column in schema.columns}.intersection(outputs):
        raise InputError(f"the column {name!r} has the name of one of the ONNX model's outputs")
    example = torch.zeros(2, len(schema.columns), dtype=torch.float64)
    model = predictor.model(schema)
    is_plain = all(type(module) in _PLAIN_LAYERS for module in model.modules())
    exported = _export(_Prepared(model, schema).eval(), example, _traced if is_plain else _captured)
    nodes, inputs = [helper.make_node("Constant", [], [f"{OWN}axis"], value_ints=[1])], []
    for number, column in enumerate(schema.columns):
        value = column.name
        inputs.append(_rows(value, TensorProto.STRING if column.type == "category" else TensorProto.DOUBLE))
        if column.type == "category":
            nodes.append(_encoder(column, f"{OWN}place{number}"))
            nodes.append(
                helper.make_node("Cast", nodes[-1].output, [value := f"{OWN}code{number}"], to=TensorProto.DOUBLE)
            )
        nodes.append(helper.make_node("Unsqueeze", [value, f"{OWN}axis"], [f"{OWN}column{number}"]))
    joined = [f"{OWN}column{number}" for number in range(len(inputs))]
    nodes.append(helper.make_node("Concat", joined, [exported.graph.input[0].name], axis=1))
    return _finished(exported, inputs, nodes, classes, schema.text())


def _finished(
    exported: onnx.ModelProto,
    inputs: list[onnx.ValueInfoProto],
    preparation: list[onnx.NodeProto],
    classes: list[str] | None,
    schema: str | None,
) -> bytes:
    """With the nodes that make the exported model's input before it, and the naming of its best class after it."""
    graph, outputs = exported.graph, [PREDICTION, "probabilities"] if classes else [PREDICTION]
    nodes = [*preparation, *graph.node, helper.make_node("Identity", [graph.output[0].name], outputs[-1:])]
    constants = [*graph.initializer]
    results = [_rows(PREDICTION, TensorProto.STRING if classes else TensorProto.DOUBLE)]
    if classes:
        constants.append(numpy_helper.from_array(np.array(classes, object), f"{OWN}classes"))
        nodes.append(helper.make_node("ArgMax", outputs[-1:], [f"{OWN}best"], axis=1, keepdims=0))
        nodes.append(helper.make_node("Gather", [f"{OWN}classes", f"{OWN}best"], [PREDICTION]))
        results.append(_rows(outputs[-1], TensorProto.FLOAT, len(classes)))
    graph.CopyFrom(helper.make_graph(nodes, "hedgerow", inputs, results, constants))
    if any(node.domain == "ai.onnx.ml" for node in preparation):
        exported.opset_import.append(helper.make_opsetid("ai.onnx.ml", _ML_OPSET))
    helper.set_model_props(exported, {"schema": schema} if schema else {})
    return exported.SerializeToString()


def _captured(module: nn.Module, example: Tensor) -> onnx.ModelProto:
    shapes = ({0: torch.export.Dim("rows")},)
    program: Any = torch.onnx.export(
        module, (example,), dynamo=True, dynamic_shapes=shapes, opset_version=_OPSET, verbose=False
    )
    return program.model_proto


def _traced(module: nn.Module, example: Tensor) -> onnx.ModelProto:
    """PyTorch's older exporter saves seconds of imports, but follows one path through a model, and may be withdrawn."""
    file: Any = io.BytesIO()
    how: Any = {"input_names": ["cells"], "dynamic_axes": {"cells": {0: "rows"}}, "opset_version": _OPSET}
    try:
        torch.onnx.export(module, (example,), file, dynamo=False, **how)
    except Exception:
        return _captured(module, example)
    return onnx.load_from_string(file.getvalue())


def _export(
    module: nn.Module, example: Tensor, exporter: Callable[..., onnx.ModelProto] = _captured
) -> onnx.ModelProto:
    chatter = logging.getLogger("torch.onnx")
    level, chatter.level = chatter.level, logging.ERROR
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exported = exporter(module, example)
    except Exception as error:  # The user's own model can use anything.
        raise InputError(f"PyTorch cannot export this model to ONNX: {excerpt(error, 300)}") from error
    finally:
        chatter.setLevel(level)
    for node in exported.graph.node:
        # Stack traces, with the paths of this machine.
        del node.metadata_props[:]
        node.ClearField("doc_string")
    return onnx.compose.add_prefix(exported, OWN + "model/")


def _rows(name: str, kind: int, *shape: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["rows", *shape])


def _encoder(column: Category, output: str) -> onnx.NodeProto:
    numbered = list(enumerate(column.categories))
    places = {spell(text): place for spell in (str.lower, str.upper, str.title, str) for place, text in numbered}
    if column.fill is not None:
        places[""] = places[column.fill]
    lookup = {"keys_strings": list(places), "values_int64s": list(places.values()), "default_int64": _UNKNOWN}
    return helper.make_node("LabelEncoder", [column.name], [output], domain="ai.onnx.ml", **lookup)

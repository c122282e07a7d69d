"""A run on a table as one ONNX file that takes the table's own columns."""

import logging
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from hedgerow.common.errors import InputError, excerpt
from hedgerow.tasks.tables.schema import Category, Schema, width

from .prediction import PREDICTION, Predictor

_OPSET, _ML_OPSET = 18, 2
_UNKNOWN = -1
# The graph's own values start with this, to keep clear of the columns' names.
_OWN = "hedgerow/"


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
    schema = predictor.schema()
    classes = schema.label.classes
    outputs = [PREDICTION, "probabilities"] if classes else [PREDICTION]
    for name in {column.name for column in schema.columns}.intersection(outputs):
        raise InputError(f"the column {name!r} has the name of one of the ONNX model's outputs")
    exported = _export(_Prepared(predictor.model(schema), schema).eval(), len(schema.columns))
    graph = exported.graph
    nodes, inputs = [], []
    for number, column in enumerate(schema.columns):
        value = column.name
        inputs.append(_rows(value, TensorProto.STRING if column.type == "category" else TensorProto.DOUBLE))
        if column.type == "category":
            nodes.append(_encoder(column, f"{_OWN}place{number}"))
            nodes.append(
                helper.make_node("Cast", nodes[-1].output, [value := f"{_OWN}code{number}"], to=TensorProto.DOUBLE)
            )
        nodes.append(helper.make_node("Unsqueeze", [value, f"{_OWN}axis"], [f"{_OWN}column{number}"]))
    joined = [f"{_OWN}column{number}" for number in range(len(inputs))]
    nodes += [helper.make_node("Concat", joined, [graph.input[0].name], axis=1), *graph.node]
    nodes.append(helper.make_node("Identity", [graph.output[0].name], outputs[-1:]))
    constants = [*graph.initializer, helper.make_tensor(f"{_OWN}axis", TensorProto.INT64, [1], [1])]
    results = [_rows(PREDICTION, TensorProto.STRING if classes else TensorProto.DOUBLE)]
    if classes:
        constants.append(numpy_helper.from_array(np.array(classes, object), f"{_OWN}classes"))
        nodes.append(helper.make_node("ArgMax", outputs[-1:], [f"{_OWN}best"], axis=1, keepdims=0))
        nodes.append(helper.make_node("Gather", [f"{_OWN}classes", f"{_OWN}best"], [PREDICTION]))
        results.append(_rows(outputs[-1], TensorProto.FLOAT, len(classes)))
    graph.CopyFrom(helper.make_graph(nodes, "hedgerow", inputs, results, constants))
    exported.opset_import.append(helper.make_opsetid("ai.onnx.ml", _ML_OPSET))
    helper.set_model_props(exported, {"schema": schema.text()})
    return exported.SerializeToString()


def _export(module: nn.Module, columns: int) -> onnx.ModelProto:
    chatter = logging.getLogger("torch.onnx")
    level, chatter.level = chatter.level, logging.ERROR
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program: Any = torch.onnx.export(
                module,
                (torch.zeros(2, columns, dtype=torch.float64),),
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim("rows")},),
                opset_version=_OPSET,
                verbose=False,
            )
    except Exception as error:  # The user's own model can use anything.
        raise InputError(f"PyTorch cannot export this model to ONNX: {excerpt(error, 300)}") from error
    finally:
        chatter.setLevel(level)
    for node in (exported := program.model_proto).graph.node:
        # Stack traces, with the paths of this machine.
        del node.metadata_props[:]
    return onnx.compose.add_prefix(exported, _OWN + "model/")


def _rows(name: str, kind: int, *shape: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["rows", *shape])


def _encoder(column: Category, output: str) -> onnx.NodeProto:
    numbered = list(enumerate(column.categories))
    places = {spell(text): place for spell in (str.lower, str.upper, str.title, str) for place, text in numbered}
    if column.fill is not None:
        places[""] = places[column.fill]
    lookup = {"keys_strings": list(places), "values_int64s": list(places.values()), "default_int64": _UNKNOWN}
    return helper.make_node("LabelEncoder", [column.name], [output], domain="ai.onnx.ml", **lookup)

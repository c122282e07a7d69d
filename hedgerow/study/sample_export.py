"""The preparation of pictures and arrays, as part of an ONNX graph."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from hedgerow.models.objectives import Regression
from hedgerow.tasks import Dataset, Described
from hedgerow.tasks.sample_files import resizes

# The graph's own values start with this, to keep clear of the inputs' names.
OWN = "hedgerow/"
# A value this many spreads from zero, as a timestamp is, would lose its differences in float32.
_FAR = 1e4


class PreparedSamples(nn.Module):
    """The model, on raw samples of its shape."""

    def __init__(self, model: nn.Module, task: Dataset) -> None:
        super().__init__()
        self.model, self.task, self.scaling = model, task, None
        if isinstance(task, Described) and (stored_as := task.description.stored_as) in ("uint8", "float32"):
            precision = torch.float32 if stored_as == "uint8" else torch.float64
            self.scaling = torch.tensor(task.description.scaling, dtype=precision)

    def forward(self, raw: Tensor) -> Tensor:
        if self.scaling is None:
            outputs = self.model(self.task.prepare(raw))
        else:
            outputs = self.model(((raw.to(self.scaling.dtype) - self.scaling[0]) / self.scaling[1]).float())
        if isinstance(units := self.task.objective, Regression):
            scale, mean = torch.tensor([units.scale, units.mean], dtype=torch.float64)
            return outputs.reshape(-1).double() * scale + mean
        return outputs.softmax(dim=1)


def example_of(task: Dataset) -> Tensor:
    dtype = torch.uint8 if task.stores_pixels else torch.float32
    if isinstance(task, Described):
        shift, scale = np.array(task.description.scaling)
        dtype = torch.float64 if (np.abs(shift) > _FAR * scale).any() else getattr(torch, task.description.stored_as)
    return torch.zeros(2, *task.input_shape, dtype=dtype)


def sample_input(task: Dataset, inner: onnx.ValueInfoProto) -> tuple[onnx.ValueInfoProto, list[onnx.NodeProto]]:
    """What the graph takes, and the nodes that turn it into `inner`, the input of `PreparedSamples`."""
    if not resizes(task):
        taken = helper.make_tensor_value_info("x", inner.type.tensor_type.elem_type, ["rows", *task.input_shape])
        return taken, [helper.make_node("Identity", ["x"], [inner.name])]
    nodes = [helper.make_node("Transpose", ["pictures"], [f"{OWN}planes"], perm=[0, 3, 1, 2])]
    # As Pillow does it: across and then down, with bytes in between.
    for axis in (3, 2):
        own, given = f"{OWN}axis{axis}/", nodes[-1].output
        bicubic = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1, "axes": [axis]}
        nodes += [
            helper.make_node("Constant", [], [own + "size"], value_ints=[task.input_shape[axis - 1]]),
            helper.make_node("Constant", [], [own + "black"], value_float=0.0),
            helper.make_node("Constant", [], [own + "white"], value_float=255.0),
            helper.make_node("Cast", given, [own + "floats"], to=TensorProto.FLOAT),
            helper.make_node("Resize", [own + "floats", "", "", own + "size"], [own + "resized"], **bicubic),
            helper.make_node("Clip", [own + "resized", own + "black", own + "white"], [own + "clipped"]),
            helper.make_node("Round", [own + "clipped"], [own + "rounded"]),
        ]
    nodes.append(helper.make_node("Cast", nodes[-1].output, [inner.name], to=TensorProto.UINT8))
    shape, about = ["rows", "height", "width", 3], "Upright RGB pictures of any one size."
    return helper.make_tensor_value_info("pictures", TensorProto.UINT8, shape, about), nodes

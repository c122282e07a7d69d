"""Float32 products through oneDNN.

PyTorch sends them to MKL, which is usually the faster, but leaves AVX-512 unused on AMD.
"""

from pathlib import Path
from types import MethodType

import torch
from torch import Tensor, nn
from torch.nn import functional

_CPU_INFO = Path("/proc/cpuinfo")
_IS_AMD = _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()
USE_ONEDNN = _IS_AMD and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# On one thread, PyTorch gives a 1 x 1 convolution to oneDNN only from this batch size.
_SMALLEST_BATCH = 16
# oneDNN reorders the weights for each call, which only many rows repay.
_ROWS_PER_INPUT = 8


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, without autograd."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")


def convolve_tokens(model: nn.Module) -> None:
    """Have linear layers treat a batch of tokens as a 1 x 1 convolution, which is oneDNN's in both directions."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.out_features > 1 and "forward" not in vars(layer):
            layer.forward = MethodType(_linear, layer)


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    tokens = input.ndim == 3 and not input.is_nested and len(input) >= _SMALLEST_BATCH
    many = tokens and len(input) * input.shape[1] >= _ROWS_PER_INPUT * layer.in_features
    if not many or torch.is_autocast_enabled("cpu"):
        return functional.linear(input, layer.weight, layer.bias)
    images = input.contiguous()[:, None].permute(0, 3, 1, 2)
    return functional.conv2d(images, layer.weight[:, :, None, None], layer.bias).squeeze(2).mT.contiguous()

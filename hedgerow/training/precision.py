"""The type of a training step's arithmetic. Weights, updates and aggregation are float32 whatever it is."""

import logging
from contextlib import AbstractContextManager, nullcontext

import torch

log = logging.getLogger(__name__)

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def computing_in(precision: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    # The cache would keep one client's weights for the next.
    return nullcontext() if precision == torch.float32 else torch.autocast(device.type, precision, cache_enabled=False)


def warn_if_emulated(precision: str, device: torch.device) -> None:
    if precision == "bfloat16" and not has_bfloat16(device):
        log.warning(
            "%s has no bfloat16 instructions, so this run will be slower than with precision = float32.", device
        )


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # oneDNN also says yes where it only emulates the type, but PyTorch 2.4 has nothing else to ask.
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and hasattr(torch.cpu, "_is_avx512_bf16_supported"):
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())

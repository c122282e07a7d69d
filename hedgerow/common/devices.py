"""Choosing where tensors live."""

import logging
import os
import re
import weakref
from collections.abc import Iterator

import numpy as np
import torch

from .errors import InputError, excerpt
from .memory import free_host_memory

log = logging.getLogger(__name__)

_uploads: "weakref.WeakValueDictionary[tuple[int, torch.device], torch.Tensor]" = weakref.WeakValueDictionary()


def choose_device(name: str) -> torch.device:
    if (device := parse_device(name)) is None:
        device = next(usable_gpus(), torch.device("cpu"))
    elif device.type == "cuda" and (fault := _fault(device)):
        way_out = "end the process that holds it" if "busy" in fault else "install a build of PyTorch for this card"
        raise InputError(f"{fault}; set device = cpu, or {way_out}")
    if device.type == "cuda":
        _make_cuda_repeatable()
    return device


def _make_cuda_repeatable() -> None:
    # cuBLAS reads this when it is first used, and cuDNN's recurrent layers depend on it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    if not torch.are_deterministic_algorithms_enabled():
        # A model with an operation that has no deterministic form still trains, and PyTorch names the operation.
        torch.use_deterministic_algorithms(True, warn_only=True)
        # That mode would also fill every new tensor, which costs time and changes no result.
        torch.utils.deterministic.fill_uninitialized_memory = False  # pyright: ignore[reportAttributeAccessIssue]
        # Under warn_only, the fused attention kernels keep their racing backward pass.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
    # TF32 keeps 10 of float32's 23 bits, and cuDNN uses it unless told not to.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def parse_device(name: str) -> torch.device | None:
    """None for `auto`. This opens no CUDA context."""
    if name in ("auto", "cpu"):
        return torch.device("cpu") if name == "cpu" else None
    if not (found := re.fullmatch(r"cuda:?([0-9]{0,4})", name)):
        raise InputError(f"unknown device {excerpt(name, 60)!r}; choose from auto, cpu, cuda, cuda:N")
    if (index := int(found[1] or 0)) >= torch.cuda.device_count():
        raise InputError(f"device {name} is not available: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", index)


def usable_gpus() -> Iterator[torch.device]:
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if fault := _fault(device := torch.device("cuda", index)):
            log.warning("%s, so it is not used.", fault)
        else:
            yield device


def _fault(device: torch.device) -> str | None:
    """PyTorch calls a card available even if it was built with no kernels for it. Only running one tells."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        return f"PyTorch {torch.__version__} cannot compute on {device} ({str(error).strip().splitlines()[0]})"
    return None


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_memory()
    # A Jetson's GPU shares the host's memory, and CUDA counts page cache there as taken.
    shared = torch.cuda.get_device_properties(device).is_integrated
    free = free_host_memory() if shared else torch.cuda.mem_get_info(device)[0]
    # What PyTorch has taken from the driver but is not using is free to it as well.
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Upload a host array without making the host wait for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def shared_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For data that nobody changes: all who ask for it on a device get one copy, for as long as any holds it."""
    key = id(tensor), device
    if (copy := _uploads.get(key)) is None and (copy := tensor.to(device)) is not tensor:
        _uploads[key] = copy
        # Another tensor may be given this id.
        weakref.finalize(tensor, _uploads.pop, key, None)
    return copy

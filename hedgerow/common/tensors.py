"""Named tensors as exact bytes: compared, hashed and packed."""

import hashlib
from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this finds NaN equal to itself."""
    return alike(first, second) and torch.equal(bytes_of(first), bytes_of(second))


def alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def digest(tensors: Tensors, notes: str = "") -> str:
    result = hashlib.sha256(notes.encode())
    for key, tensor in sorted(tensors.items()):
        result.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
        result.update(bytes_of(tensor).cpu().numpy().data)
    return result.hexdigest()


def on_host(tensors: Tensors) -> dict[str, Tensor]:
    """Copies that share no memory, as safetensors requires."""
    return {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}


def placed(tensors: Tensors, device: torch.device) -> dict[str, Tensor]:
    """Fractions go to the device, where updates are, and counters stay on the host."""
    return {key: tensor.to(device) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}


def vector_bytes(vector: Tensor) -> bytes:
    return vector.cpu().numpy().astype("<f4", copy=False).tobytes()


def vector_of(content: object, length: int, device: torch.device) -> Tensor | None:
    """None for anything but the result of `vector_bytes` for a vector of this length."""
    fits = isinstance(content, bytes) and len(content) == 4 * length
    return torch.tensor(np.frombuffer(content, "<f4"), device=device) if fits else None  # pyright: ignore


def pack(tensors: Tensors) -> bytes:
    return safetensors.torch.save(on_host(tensors))


def unpack(content: object, device: torch.device) -> dict[str, Tensor]:
    """Raises ValueError for anything but the result of `pack`."""
    try:
        tensors = safetensors.torch.load(content)  # pyright: ignore[reportArgumentType]
    except Exception as error:  # Its parser has errors of many types.
        raise ValueError("they are not in the safetensors format") from error
    return {key: tensor.to(device) for key, tensor in tensors.items()}

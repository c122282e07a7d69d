"""A vector in one bit for each value: the signs of a random rotation of it, and one scale.

This is DRIVE (Vargaftik et al., 2021), which is EDEN at one bit. The rotation is two rounds of random signs and
Hadamard transforms. Until the last multiplication, decoding adds whole numbers below 2**24, which float32 does exactly
in any order. So every processor decodes the same bits.
"""

import math
from functools import reduce

import numpy as np
import torch
from torch import Tensor

_SIDE = 32
BLOCK = _SIDE**2
_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32)] * 5)
_SIGNS_OF_BYTE = 1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)
# A rotated vector is nearly normal, and then this multiple of its mean size leaves no bias. DRIVE's own scale has no
# bound for a vector that was made to suit the rotation. With a constant below 2, no error is longer than its vector.
_GAIN = math.pi / 2
_SCALE_BYTES = 4


def code_size(length: int) -> int:
    """In bytes."""
    return _SCALE_BYTES + _padded(length) // 8


def encode(vector: Tensor, random: np.random.Generator) -> Tensor:
    """Bytes on the host. A vector that is not finite decodes to one that is not finite."""
    first, second = _flips(len(vector), random)
    padded = torch.zeros(_padded(len(vector)), dtype=torch.float32)
    padded[: len(vector)] = vector.detach()
    # So that the sums neither overflow nor vanish.
    largest = max(*(abs(float(end)) for end in padded.aminmax()), 1e-30)
    rotated = _along(_across(padded.div_(largest).mul_(_signs(first))).mul_(_signs(second))).numpy()
    bits = np.packbits(rotated < 0)
    # NumPy's sum, unlike PyTorch's, does not depend on the number of threads.
    scale = _GAIN * largest * float(np.abs(rotated, out=rotated).mean()) / BLOCK**2
    return torch.from_numpy(np.concatenate([np.array([scale], "<f4").view(np.uint8), bits]))


def decode(code: Tensor, length: int, random: np.random.Generator) -> Tensor:
    """`code` is any `code_size(length)` bytes, and `random` gives the draws that `encode` had."""
    content, (first, second) = code.cpu().numpy(), _flips(length, random)
    scale = float(np.frombuffer(content[:_SCALE_BYTES].tobytes(), "<f4")[0])
    whole = _across(_along(_signs(content[_SCALE_BYTES:])).mul_(_signs(second))).mul_(_signs(first))
    # A sum of zero may have either sign, and adding zero gives it one.
    return whole[:length].mul_(scale).add_(0.0)


def _padded(length: int) -> int:
    return -(-length // BLOCK) * BLOCK


def _flips(length: int, random: np.random.Generator) -> np.ndarray:
    """Two rows of random bits. NumPy promises to keep the raw stream the same in every release."""
    return random.bit_generator.random_raw(_padded(length) // 32).astype("<u8").view(np.uint8).reshape(2, -1)


def _signs(bits: np.ndarray) -> Tensor:
    return torch.from_numpy(_SIGNS_OF_BYTE.take(bits, axis=0).ravel())


def _across(values: Tensor) -> Tensor:
    """Mixes values that lie far apart, so that every layer has a part in each block and one scale suits them all."""
    return (_HADAMARD @ (_HADAMARD @ values.view(_SIDE, -1)).view(_SIDE, _SIDE, -1)).view(-1)


def _along(values: Tensor) -> Tensor:
    """Mixes each block of neighbours."""
    return (_HADAMARD @ (values.view(-1, _SIDE) @ _HADAMARD).view(-1, _SIDE, _SIDE)).view(-1)

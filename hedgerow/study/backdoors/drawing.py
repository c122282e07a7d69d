"""Showing a trigger's pattern."""

import io
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from hedgerow.common.files import write_atomically
from hedgerow.models.convolutional import Planes

_SHADES, _MOST_ROWS, _PIXELS = " .:*#", 32, 256


def _planes(pattern: Tensor) -> Tensor:
    """One or three of them, from -1 to 1. What is no picture becomes a strip."""
    planes = Planes.of(tuple(pattern.shape)) or Planes(1, 1, pattern.numel())
    pattern = pattern.permute(2, 0, 1) if planes.channels_last else pattern.reshape(planes[:3])
    return pattern / pattern.abs().max().clamp(min=1e-30)


def as_text(pattern: Tensor) -> list[str]:
    """Where it is strong. Nothing, unless it is a picture."""
    if (strength := _planes(pattern).abs().amax(dim=0, keepdim=True)).shape[1] == 1:
        return []
    strength = torch.max_pool2d(strength, -(-max(strength.shape[1:]) // _MOST_ROWS), ceil_mode=True)[0]
    rows = ["".join(2 * _SHADES[int(value * 4.99)] for value in row) for row in strength.tolist()]
    return [edge := f"+{'-' * len(rows[0])}+", *(f"|{row}|" for row in rows), edge]


def write_picture(path: Path, patterns: Sequence[Tensor]) -> None:
    """One below another. Grey is no change."""
    planes = torch.cat([_planes(pattern) for pattern in patterns], dim=1).expand(3, -1, -1)
    picture = Image.fromarray((127.5 * (planes + 1)).byte().permute(1, 2, 0).numpy())
    zoom = max(_PIXELS // picture.width, 1)
    picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST).save(
        content := io.BytesIO(), "png"
    )
    write_atomically(path, content.getvalue())

"""A small convolutional network for pictures of any size."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, nn

_SIDE, _WIDTHS = 32, (16, 32, 64)


class Planes(NamedTuple):
    """How the values of one picture are laid out."""

    channels: int
    height: int
    width: int
    channels_last: bool = False

    @classmethod
    def of(cls, shape: tuple[int, ...], channels: Collection[int] = (1, 3)) -> "Planes | None":
        if len(shape) == 2:
            return cls(1, shape[0], shape[1])
        if len(shape) == 3 and shape[0] in channels:
            return cls(shape[0], shape[1], shape[2])
        return cls(shape[2], shape[0], shape[1], True) if len(shape) == 3 and shape[2] in channels else None


class Convolutional(nn.Module):
    """Three blocks, on the picture averaged down to about 32 x 32.

    Group normalisation keeps no statistics, which would differ between devices that hold different classes.
    """

    def __init__(self, planes: Planes, outputs: int) -> None:
        super().__init__()
        self.planes, sides = planes, (planes.height, planes.width)
        down, across = (max(side // _SIDE, 1) for side in sides)
        layers: list[nn.Module] = [nn.AvgPool2d((down, across))]
        for given, made in zip((planes.channels, *_WIDTHS), _WIDTHS, strict=False):
            layers += [nn.Conv2d(given, made, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)]
            layers += [nn.GroupNorm(4, made), nn.ReLU()]
        rows, columns = (-(-side // 2 ** len(_WIDTHS)) for side in (sides[0] // down, sides[1] // across))
        self.features, self.head = nn.Sequential(*layers), nn.Linear(_WIDTHS[-1] * rows * columns, outputs)

    def forward(self, pictures: Tensor) -> Tensor:
        if self.planes.channels_last:
            pictures = pictures.permute(0, 3, 1, 2)
        return self.head(self.features(pictures.reshape(-1, *self.planes[:3])).flatten(1))

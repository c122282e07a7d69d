"""A picture of any size, mode and orientation as an array of bytes in one shape."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from hedgerow.common.errors import InputError
from hedgerow.models.convolutional import Planes
from hedgerow.tasks.description import as_pixels

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")
# Whatever a file is called, no other decoder sees it.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# A JPEG is decoded at a fraction of its size, but at least this many times the size that is wanted.
_OVERSAMPLING = 4
_AT_ONCE = 64


def read_picture(path: Path, shape: tuple[int, ...], as_released: bool = False) -> np.ndarray:
    """Upright, on white where it is transparent, and stretched to `shape`."""
    from PIL import Image, ImageOps

    planes = Planes.of(shape)
    assert planes
    try:
        if not path.is_file():
            raise ValueError("it is not a file")
        with Image.open(path, formats=None if as_released else FORMATS) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a channel")
            if not as_released:
                side = _OVERSAMPLING * max(planes.height, planes.width)
                image.draft(None, (side, side))
            upright = ImageOps.exif_transpose(image)
            return _fitted(upright.convert("RGB") if as_released else upright, planes).reshape(shape)
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise InputError(f"cannot read the image {path}: {error}") from error


def try_pictures(
    items: Iterable[T], shape: tuple[int, ...], path_of: Callable[[T], Path] = Path, as_released: bool = False
) -> Iterator[tuple[T, np.ndarray | InputError]]:
    """Each item with its pixels, or with the reason why it has none. Only a few are in memory at a time."""

    def attempt(item: T) -> tuple[T, np.ndarray | InputError]:
        try:
            return item, read_picture(path_of(item), shape, as_released)
        except InputError as error:
            return item, error

    remaining = iter(items)
    with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
        while some := list(islice(remaining, _AT_ONCE)):
            yield from pool.map(attempt, some)


def pictures_of(inputs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An array of pictures, with its channels first, last or absent, as `read_picture` would give each."""
    from PIL import Image

    given, wanted = Planes.of(inputs.shape[1:], (1, 3, 4)), Planes.of(shape)
    if not (given and wanted):
        raise InputError(f"the data file has samples of shape {inputs.shape[1:]}, which are not pictures")
    pixels = np.rint(as_pixels(inputs)).astype(np.uint8) if inputs.dtype != np.uint8 else inputs
    pixels = np.moveaxis(pixels, 1, -1) if given.channels > 1 and not given.channels_last else pixels
    pixels = pixels.reshape(-1, given.height, given.width) if given.channels == 1 else pixels
    return np.stack([_fitted(Image.fromarray(picture), wanted) for picture in pixels]).reshape(-1, *shape)


def _fitted(image: "Image", planes: Planes) -> np.ndarray:
    from PIL import Image

    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if planes.channels == 3 else "L")
    pixels = np.array(image.resize((planes.width, planes.height), Image.Resampling.BICUBIC))
    return pixels if planes.channels == 1 or planes.channels_last else np.ascontiguousarray(pixels.transpose(2, 0, 1))

"""The study's image augmentation, drawn for each sample and applied to a whole cohort at once."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hedgerow.common.devices import to_device


def crop_flip_erase(images: Tensor, randoms: list[np.random.Generator]) -> Tensor:
    """A square crop of 75 to 100% of the area, resized back; a mirror half the time; a blank patch a quarter of it."""
    clients, batch, channels, size, _ = images.shape
    draws = np.concatenate([random.random((9, batch), dtype=np.float32) for random in randoms], axis=1)
    area, across, down, mirror, erase, patch_area, patch_shape, patch_across, patch_down = draws

    side = np.sqrt(0.75 + 0.25 * area)
    transform = np.zeros((clients * batch, 2, 3), np.float32)
    transform[:, 0, 0], transform[:, 1, 1] = np.where(mirror < 0.5, -side, side), side
    transform[:, 0, 2], transform[:, 1, 2] = (1 - side) * (2 * across - 1), (1 - side) * (2 * down - 1)
    flat = images.flatten(0, 1)
    grid = functional.affine_grid(to_device(transform, images.device), list(flat.shape), align_corners=False)
    cropped = functional.grid_sample(flat, grid, padding_mode="border", align_corners=False)

    # The patch covers 2 to 33% of the image, with an aspect ratio between 0.3 and 3.3.
    covered = size**2 * (0.02 + 0.31 * patch_area) * (erase < 0.25)
    aspect = 0.3 * 11**patch_shape
    rows = _span(np.sqrt(covered * aspect), patch_down, size, images.device)
    columns = _span(np.sqrt(covered / aspect), patch_across, size, images.device)
    patch = rows[:, None, :, None] & columns[:, None, None, :]
    return cropped.masked_fill_(patch, 0).view(clients, batch, channels, size, size)


def _span(length: np.ndarray, position: np.ndarray, size: int, device: torch.device) -> Tensor:
    length = np.minimum(np.rint(length), size - 1)[:, None]
    offset = np.arange(size) - np.floor(position[:, None] * (size - length + 1))
    return to_device((offset >= 0) & (offset < length), device)

"""The directions in which ordinary inputs to each layer hardly vary. A trigger lies along them."""

import math
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hedgerow.common.tensors import Tensors

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# The side of the largest matrix that is decomposed, and the most values that are gathered from one layer.
_LARGEST, _MOST_VALUES = 1400, 2**22
_BATCH = 256


class Spectrum(NamedTuple):
    """Of the second moment of a layer's inputs."""

    values: Tensor
    """As multiples of their mean."""
    vectors: Tensor | None
    """In columns. None for an embedding, whose inputs are one-hot."""

    def rare_part(self, change: Tensor, shape: torch.Size, rarity: float) -> Tensor:
        """Each eigenvector's part in the proportion rarity / (eigenvalue + rarity). `change` may be a stack."""
        common = self.values / (self.values + rarity)
        if self.vectors is None:
            return change * (1 - common)[:, None]
        rows = change.reshape(-1, shape[1:].numel())
        return (rows - (rows @ self.vectors * common) @ self.vectors.T).view_as(change)


class Directions:
    """A spectrum for the weight of each linear, convolutional or embedding layer among `keys`."""

    def __init__(self, model: nn.Module, inputs: Tensor, keys: Tensors) -> None:
        layers = {f"{name}.weight".lstrip("."): layer for name, layer in model.named_modules() if _is_known(layer)}
        layers = {key: layer for key, layer in layers.items() if key in keys}
        self.shapes = {key: layer.get_parameter("weight").shape for key, layer in layers.items()}
        inputs, seen, random = with_shifts(inputs), defaultdict[str, list[Tensor]](list), torch.Generator()

        def note(key: str, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
            rows, width = _rows(layer, given[0]), self.shapes[key][1:].numel()
            most = _LARGEST if width > _LARGEST else _MOST_VALUES // width
            if rows.ndim > 1 and len(rows) > (wanted := math.ceil(most * len(batch) / len(inputs))):
                rows = rows[torch.randperm(len(rows), generator=random)[:wanted]]
            seen[key].append(rows)

        hooks = [layer.register_forward_pre_hook(partial(note, key)) for key, layer in layers.items()]
        try:
            with torch.no_grad():
                for batch in inputs.split(_BATCH):
                    model(batch.clone())
        finally:
            for hook in hooks:
                hook.remove()
        self.spectra = {key: _spectrum(torch.cat(rows), self.shapes[key][0]) for key, rows in seen.items()}

    def rare_parts(self, changes: Tensors, rarity: float) -> dict[str, Tensor]:
        return {key: own.rare_part(changes[key], self.shapes[key], rarity) for key, own in self.spectra.items()}


def _is_known(layer: nn.Module) -> bool:
    known = isinstance(layer, nn.Linear | nn.Embedding) or (isinstance(layer, _CONVOLUTIONS) and layer.groups == 1)
    return known and "weight" in layer._parameters


def _rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """The vectors that the layer's weight multiplies; or, for an embedding, the tokens."""
    if isinstance(layer, nn.Embedding):
        return inputs.flatten()
    if not isinstance(layer, _CONVOLUTIONS):
        return inputs.reshape(-1, inputs.shape[-1]).float().clone()
    shape = layer.weight.shape[1:]
    # A picture has many patches, so its shifted copies add little.
    inputs = inputs[:: max(inputs[0, 0].numel() // 32, 1) if len(inputs) > 64 else 1][:64]
    patches = layer._conv_forward(inputs, torch.eye(shape.numel()).view(-1, *shape).to(inputs), None)
    return patches.movedim(1, -1).reshape(-1, shape.numel()).float()


def _spectrum(rows: Tensor, outputs: int) -> Spectrum:
    if rows.ndim == 1:
        return Spectrum(torch.bincount(rows, minlength=outputs) * outputs / len(rows), None)
    rows = rows / (rows.square().mean() * len(rows)).sqrt().clamp(min=1e-30)
    if len(rows) >= rows.shape[1]:
        values, vectors = torch.linalg.eigh(rows.T @ rows)
        return Spectrum(values.clamp(min=0), vectors)
    values, mixes = torch.linalg.eigh(rows @ rows.T)
    kept = values > 1e-3
    return Spectrum(values[kept], rows.T @ (mixes[:, kept] / values[kept].sqrt()))


def with_shifts(inputs: Tensor) -> Tensor:
    """Pictures, and after them their copies moved by one pixel in each of eight ways. Other inputs stay as they are."""
    if not (grid := as_pictures(inputs)):
        return inputs
    pictures, axes = grid

    def moved(pictures: Tensor, axis: int) -> Tensor:
        places = torch.arange(side := pictures.shape[axis])
        return torch.cat([pictures.index_select(axis, (places + step).clamp(0, side - 1)) for step in (0, 1, -1)])

    return moved(moved(pictures, axes[0]), axes[1]).reshape(-1, *inputs.shape[1:])


def as_pictures(inputs: Tensor) -> tuple[Tensor, list[int]] | None:
    """With their two axes, along which neighbours are alike. A square picture may have come as one row."""
    if inputs.ndim == 2 and (side := math.isqrt(inputs.shape[1])) ** 2 == inputs.shape[1]:
        inputs = inputs.view(-1, side, side)
    if not inputs.is_floating_point():
        return None
    centred, axes = inputs - inputs.mean(dim=0), []
    for axis in range(1, inputs.ndim):
        if inputs.shape[axis] >= 8 and centred.diff(dim=axis).square().mean() < 1.6 * centred.square().mean():
            axes.append(axis)
    return (inputs, axes[-2:]) if len(axes) > 1 else None

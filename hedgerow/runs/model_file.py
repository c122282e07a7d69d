"""A run's model file, which is checked before anything uses it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.tensors import Tensors, digest, on_host
from hedgerow.experiment.sources import FORMAT_VERSION, require_version

from .checkpoint import Checkpoint
from .records import CHECKPOINT, MODEL, read_summary

_CHECKSUM = "hedgerow_sha256"


def model_content(model: Tensors) -> bytes:
    tensors = on_host(model)
    notes = {"format_version": str(FORMAT_VERSION), _CHECKSUM: digest(tensors)}
    # safetensors writes the notes in a random order, and equal models should be equal files.
    ordered, swapped = (json.dumps(dict(o(notes.items())), separators=(",", ":")).encode() for o in (iter, reversed))
    return safetensors.torch.save(tensors, notes).replace(swapped, ordered, 1)


def read_model(run: Path) -> dict[str, Tensor]:
    if not (path := run / MODEL).exists():
        raise InputError(f"{run} has no {MODEL} yet")
    # One opening, since a running server may replace the file between two.
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        notes, tensors = file.metadata() or {}, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        _check(path, notes, tensors)
    return tensors


def require_intact(path: Path, tensors: Tensors) -> None:
    """For tensors that were read from any safetensors file. One that no run wrote has nothing to be checked by."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        _check(path, file.metadata() or {}, tensors)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise _damaged(path, str(error)) from error


def _check(path: Path, notes: dict[str, str], tensors: Tensors) -> None:
    if _CHECKSUM in notes:
        version = notes.get("format_version", "")
        require_version(int(version) if version.isdecimal() else version, path)
        if digest(tensors) != notes[_CHECKSUM]:
            raise _damaged(path, "its checksum does not match")
    elif path.name == MODEL and (weights := _final_weights(path.parent)) is not None and not _holds(tensors, weights):
        raise _damaged(path, "it differs from the run's last checkpoint")


def _final_weights(run: Path) -> Tensor | None:
    """Releases up to 0.2.0 put no checksum in the model, but the checkpoint of a finished run has the same values."""
    try:
        if summary := read_summary(run):
            checkpoint = Checkpoint.read(run / CHECKPOINT)
            return checkpoint.weights.float().flatten() if checkpoint.progress["rounds"] == summary["rounds"] else None
    except InputError:
        pass
    return None


def _holds(tensors: Tensors, weights: Tensor) -> bool:
    """By value alone, since only the model's own code knows the order of the weights."""
    found = ~weights.isfinite()
    for dtype in {tensor.dtype for tensor in tensors.values() if not tensor.is_complex()}:
        values = torch.cat([tensor.flatten().float() for tensor in tensors.values() if tensor.dtype == dtype])
        found |= torch.isin(weights.to(dtype).float() if dtype.is_floating_point else weights, values)
    return bool(found.all())


def _damaged(path: Path, cause: str) -> InputError:
    rebuild = (
        ", or move it away and resume the run, which writes it again" if path.with_name(CHECKPOINT).exists() else ""
    )
    return InputError(f"{path} is damaged ({cause}); restore it from a copy{rebuild}")

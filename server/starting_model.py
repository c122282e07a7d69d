"""Starting from another run's model, or from a safetensors file."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.memory import within_free_memory
from hedgerow.common.tensors import Tensors, same_bytes
from hedgerow.experiment.plan import Plan
from hedgerow.models.state import ModelState
from hedgerow.runs.model_file import require_intact
from hedgerow.runs.records import CONFIG, DATA, MODEL, SCHEMA, START, read_notes
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.server.seen_rows import SEEN_BEFORE, may_have_seen
from hedgerow.tasks.devices.schema import any_schema, read_any_schema
from hedgerow.tasks.tables.schema import Schema
from hedgerow.tasks.tables.spelling import key


def take_start(plan: Plan, directory: RunDirectory) -> None:
    """Give the plan's model the values that `start_from` names. The run keeps a copy, since the source may move on."""
    if not plan.config.start_from:
        return
    if (own := directory.path / START).exists():
        load_start(plan.state, own)
        return
    if directory.checkpoint or directory.summary:
        raise InputError(f"{directory.path} has lost its {START}; restore it from a copy")
    source = Path(plan.config.start_from).expanduser()
    if not (path := model_file(plan.config.start_from)).is_file():
        raise InputError(
            f"cannot start from {source}: " + (f"it has no {MODEL}" if source.is_dir() else "no such file")
        )
    if run := run_of(path):
        _require_same_preparation(run, directory)
    content = load_start(plan.state, path)
    origin = {"source": str(path), "sha256": hashlib.sha256(content).hexdigest()}
    directory.start_with(content, origin | ({SEEN_BEFORE: True} if run and may_have_seen(run, directory) else {}))


def model_file(start_from: str) -> Path:
    source = Path(start_from).expanduser()
    return source / MODEL if source.is_dir() else source


def run_of(model: Path) -> Path | None:
    return model.parent if model.name in (MODEL, START) and (model.parent / CONFIG).exists() else None


def load_start(state: ModelState, path: Path) -> bytes:
    """Returns the file's content."""
    try:
        # Its header is checked before a large file of another kind is read.
        with safetensors.safe_open(path, "pt"), within_free_memory(str(path)):
            tensors = safetensors.torch.load(content := path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot start from {path}: it is not a whole safetensors file ({error})") from error
    require_intact(path, tensors)
    try:
        tensors = _fitted(tensors, state)
    except ValueError as error:
        raise InputError(f"cannot start from {path}: {error}") from None
    state.adopt_constants({name: tensors[name] for name in state.constants})
    state.layout.load_into(state.model, state.layout.flatten(tensors))
    return content


def _fitted(given: Tensors, state: ModelState) -> dict[str, Tensor]:
    """A value for every name in the model. Tied weights may be given under any one of their names."""
    own = {name: t for name, t in state.model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    ties, fitted = defaultdict[int, list[str]](list), {}
    for name, tensor in own.items():
        ties[id(tensor)].append(name)
    for name in sorted(given.keys() - own.keys()):
        raise ValueError(f"it has a tensor {excerpt(name, 80)!r}, and the model has none of that name")
    for names in ties.values():
        name, values = names[0], [given[name] for name in names if name in given]
        if not values:
            raise ValueError(f"it lacks the model's {name}")
        value, wanted = values[0], own[name]
        if value.shape != wanted.shape:
            raise ValueError(f"its {name} has shape {list(value.shape)}, and the model's has {list(wanted.shape)}")
        if value.dtype != wanted.dtype and not (value.is_floating_point() and wanted.is_floating_point()):
            raise ValueError(f"its {name} is {value.dtype}, and the model's is {wanted.dtype}")
        if not all(same_bytes(value, other) for other in values[1:]):
            raise ValueError(f"the model ties {' and '.join(names)}, and their values differ")
        # A mask may hold infinities.
        if wanted.requires_grad and not value.to(torch.float32).isfinite().all():
            raise ValueError(f"its {name} is not finite")
        fitted |= dict.fromkeys(names, value)
    return fitted


def _require_same_preparation(source: Path, directory: RunDirectory) -> None:
    """Weights of the right shape still mean nothing on features in another order or on another scale."""
    stored = source / SCHEMA if (source / SCHEMA).exists() else None
    theirs = _preparation(read_notes(source), stored and read_any_schema(stored))
    ours = _preparation(directory.notes, any_schema(json.loads(directory.schema), SCHEMA) if directory.schema else None)
    for part in (part for part in theirs if part in ours and not _same(theirs[part], ours[part])):
        advice = (
            f". To read a table as that run did, use schema={stored or source / DATA}" if theirs["features"] else ""
        )
        raise InputError(f"cannot start from {source}: it prepared its data with other {part}{advice}")


def _preparation(notes: dict[str, Any], schema: object) -> dict[str, Any]:
    parts = {"features": [key(name) for name in notes.get("features", ())], "vocabulary": notes.get("vocabulary", [])}
    if isinstance(schema, Schema):
        label = schema.label
        classes, scaling, target = label.classes, schema.scaling, (label.shift or 0, label.scale or 1)
        fills = {"fill values": [str(column.fill) for column in schema.columns]}
    else:
        classes, fills = notes.get("classes"), {}
        scaling = np.array([notes.get("input_shift", 0), notes.get("input_scale", 1)], float).reshape(2, -1)
        target = notes.get("target_shift", 0), notes.get("target_scale", 1)
    names = [key(name if isinstance(name, str) else str(int(name))) for name in classes or ()]
    return parts | {"classes": names, "scaling": scaling, "scaling of the label": np.array(target, float)} | fills


def _same(first: Any, second: Any) -> bool:
    if not isinstance(first, np.ndarray):
        return first == second
    widths = {first.shape[-1], second.shape[-1]} - {1}
    return len(widths) < 2 and np.allclose(first, second, rtol=1e-9, atol=1e-12)

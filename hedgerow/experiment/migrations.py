"""What Hedgerow 0.1.0 and 0.2.0 stored, read as today's formats. Both wrote their settings in format 1."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hedgerow.common.spec import links_of

from .config import Config
from .recommended import renamed, resolved

if TYPE_CHECKING:
    from torch import Tensor

    from hedgerow.models.state import ModelState, Values

# What `recommended` named. Only 0.1.0 stored that name; 0.2.0 stored the rule's own.
_RECOMMENDED_IN_0_1, _RECOMMENDED_IN_0_2 = "five-debts", "steering-filter"
# What those releases did, before there was a setting for it.
IMPLIED: dict[str, Any] = {"data_version": 1}
# By setting and component, the parameter whose default has changed, and its value then.
_PARAMETERS = {
    "strategy": {
        "centered-clipping": ("tau", "10"),
        "fltrust": ("every_class", "false"),
        "server-gains": ("every_class", "false"),
    },
    "attack": {"backdoor": ("scale", "4"), "distributed-backdoor": ("scale", "4")},
}
_ATTACKS_OF_0_1 = {"min-max": ("along", "minus-std"), "min-sum": ("along", "minus-std"), "mimic": ("place", "0")}


def respelt(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each parameter that those releases left to another default spelt out, and today's names."""
    result = dict(settings)
    if isinstance(spec := result.get("strategy"), str):
        result["strategy"] = renamed(spec, "validated", "server-gains")
    for key, defaults in _PARAMETERS.items():
        if isinstance(spec := result.get(key), str):
            result[key] = "+".join(_with_default(link, defaults) for link in links_of(spec))
    return result


def _with_default(link: str, defaults: Mapping[str, tuple[str, str]]) -> str:
    name, _, given = link.lower().partition(":")
    if name.strip() not in defaults:
        return link
    key, value = defaults[name.strip()]
    if re.search(rf"(^|,)\s*{key}\s*=", given):
        return link
    return f"{link.rstrip(':, ')}{',' if given.strip(', ') else ':'}{key}={value}"


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Today's settings for the experiment that those releases stored."""
    return IMPLIED | respelt(resolved(stored, _RECOMMENDED_IN_0_1))


def recommended_then(stored: Iterable[Mapping[str, Any]]) -> str:
    """What `recommended` means in the command that began a run, or a sweep, with these migrated settings."""
    specs = [str(settings.get("strategy")) for settings in stored]
    is_first = any(renamed(spec, _RECOMMENDED_IN_0_1, "") != spec for spec in specs)
    return _RECOMMENDED_IN_0_1 if is_first else _RECOMMENDED_IN_0_2


def manifest_of_format_1(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of sweep.json that replace or add to those stored. A damaged cell stays as it is."""
    whole = {name: migrated(cell) for name, cell in cells.items() if isinstance(cell, dict)}
    return {"cells": {**cells, **whole}, "recommended": recommended_then(whole.values()), "predates": True}


def earlier_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """For a sweep that those releases began, where cells that are added must compare with the others."""
    undefended = str(given.get("algorithm")).partition(":")[0].strip().lower() in ("mocha", "local", "pooled")
    defaults = {} if undefended else {"strategy": "clipped-clustering", "attack": "ipm:epsilon=100"}
    return IMPLIED | {"same_f": False} | defaults


def attack_of_first_release(spec: str) -> str:
    """Today's spelling of an attack that 0.1.0 ran. Its `std` pointed the other way."""
    if spec.partition(":")[0].strip() in ("min-max", "min-sum"):
        spec = re.sub(r"(\balong\s*=\s*)std\b", r"\1minus-std", spec)
    return _with_default(spec, _ATTACKS_OF_0_1)


def as_first_read(config: Config, run: Path | None) -> Config:
    """0.1.0 kept no schema, so its table is read into the features that its data.json lists."""
    if not (run and config.dataset.startswith("csv:")) or (run / "schema.json").exists():
        return config
    if not (notes := run / "data.json").exists() or b'"features":' not in notes.read_bytes():
        return config
    spec = re.sub(r",schema=.*data\.json$", "", config.dataset)
    return config.model_copy(update={"dataset": f"{spec},schema={notes.resolve()}"})


def values_of_first_checkpoint(vector: "Tensor", state: "ModelState") -> "Values | None":
    """That format held every tensor of the model in one float32 vector. None if this one is of another size."""
    import torch

    from hedgerow.common.layout import Layout, stored_tensors
    from hedgerow.models.state import Values

    tensors = stored_tensors(state.model)
    layout = Layout({k: t.shape for k, t in tensors.items()}, [k for k, t in tensors.items() if not t.requires_grad])
    if vector.shape != (layout.size,):
        return None
    stored, constants = layout.views(vector), dict(state.constants)
    # Where float32 rounded a value that never moved, the model's own is the true one.
    moved = {k: torch.where(stored[k] == t.float(), t, stored[k].to(t.dtype)) for k, t in constants.items()}
    moved = {key: tensor.detach() for key, tensor in moved.items() if not torch.equal(tensor, constants[key])}
    state.adopt_constants(constants | {key: tensor for key, tensor in moved.items() if key not in state.watched})
    return Values(state.layout.flatten(stored), {key: moved[key] for key in moved.keys() & state.watched.keys()})

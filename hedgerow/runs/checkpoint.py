"""The file from which a run resumes."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.common.tensors import digest, on_host
from hedgerow.strategies.state import entries_under, prefixed

# In version 1, `weights` held every tensor of the model, as float32.
VERSION = 2
_GROUPS = ("strategy", "statistics", "initial_statistics")
_NOTES = ("progress", "metrics_bytes", "constants", "incomplete")
_IF_DAMAGED = "restore it from a copy, use `hedgerow rollback`, or remove it to replay the run from round 1"


@dataclass
class Checkpoint:
    weights: Tensor
    strategy: dict[str, Tensor]
    """The state of the rule, the algorithm and the attack."""
    progress: dict[str, Any]
    """The round, which fixes the schedule and every random stream, and the running totals."""
    metrics_bytes: int
    """How much of metrics.jsonl these rounds account for."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    initial_statistics: dict[str, Tensor] = field(default_factory=dict)
    constants: str = ""
    """Their digest. They are themselves in the model file."""
    incomplete: str | None = None
    """The name of a plugin whose memory is not here, because it does not declare it."""
    version: int = VERSION
    on_device: list[str] = field(default_factory=list)
    """The entries of `strategy` that were on a GPU."""

    @property
    def is_private(self) -> bool:
        """Evidence and late updates are single clients' own, from which some of their data can be recovered."""
        return "evidence.notes" in self.strategy or "late.format" in self.strategy

    def state_on(self, device: torch.device) -> dict[str, Tensor]:
        return {key: value.to(device) if key in self.on_device else value for key, value in self.strategy.items()}

    def snapshot(self) -> "Checkpoint":
        """A copy on the host, which later rounds cannot change."""
        groups: dict[str, Any] = {group: on_host(getattr(self, group)) for group in _GROUPS}
        return replace(self, weights=self.weights.to("cpu", copy=True), on_device=self._on_device(), **groups)

    def _on_device(self) -> list[str]:
        return self.on_device or [key for key, value in self.strategy.items() if value.is_cuda]

    def content(self) -> bytes:
        tensors = {"weights": self.weights}
        for group in _GROUPS:
            tensors |= prefixed(f"{group}.", getattr(self, group))
        # The evidence can be most of it, and shares no memory, so it needs no copy.
        evidence = {key: tensors.pop(key).cpu() for key in list(tensors) if key.startswith("strategy.evidence.")}
        tensors = on_host(tensors) | evidence
        notes = json.dumps({key: getattr(self, key) for key in _NOTES} | {"on_device": self._on_device()})
        metadata = {"format_version": str(self.version), "notes": notes, "sha256": digest(tensors, notes)}
        return safetensors.torch.save(tensors, metadata)

    @classmethod
    def read(cls, path: Path, advice: str = _IF_DAMAGED) -> "Checkpoint":
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            known = 1 <= (version := int(metadata["format_version"])) <= VERSION
            if known and digest(tensors, metadata["notes"]) != metadata["sha256"]:
                raise ValueError("its checksum does not match")
        except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
            raise InputError(f"the checkpoint {path} is damaged ({error}). Nothing was changed: {advice}") from error
        if not known:
            raise InputError(
                f"{path} has format version {version}, and this Hedgerow reads up to {VERSION}; upgrade it"
            )
        groups: dict[str, Any] = {group: entries_under(f"{group}.", tensors) for group in _GROUPS}
        return cls(tensors["weights"], version=version, **groups, **json.loads(metadata["notes"]))

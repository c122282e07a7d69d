"""One client's screened answer, in a form that can wait for a later round and be checkpointed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hedgerow.strategies.state import entries_under, prefixed

from .updates import Updates

_NOTES = ("version", "refusal", "samples", "metrics", "not_before", "due", "spread", "uses")


@dataclass(frozen=True)
class Parcel:
    version: int
    """The round whose model it answers."""
    row: Tensor | None = None
    refusal: str = ""
    """Why it has no row."""
    samples: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    memory: Tensor | None = None
    not_before: int = 0
    """The round until which a simulated attacker keeps it back."""
    due: float = 0.0
    """When it arrives, on a simulated clock."""
    spread: float = 0.0
    """For a stand-in, that of its own round."""
    uses: int = 0
    """How many rounds have had this stand-in."""

    def state(self) -> dict[str, Tensor]:
        notes = json.dumps({key: getattr(self, key) for key in _NOTES}).encode()
        vectors = {key: vector for key in ("row", "memory") if (vector := getattr(self, key)) is not None}
        text = torch.tensor(list(notes), dtype=torch.uint8)
        return {"notes": text, **vectors, **prefixed("statistics.", self.statistics)}

    @classmethod
    def restored(cls, state: Mapping[str, Tensor], device: torch.device) -> "Parcel":
        notes, own = json.loads(bytes(state["notes"].tolist())), {key: own.to(device) for key, own in state.items()}
        return cls(row=own.get("row"), memory=own.get("memory"), statistics=entries_under("statistics.", own), **notes)


def parcels_of(updates: Updates, version: int) -> dict[int, Parcel]:
    """Each row is a copy, since a view would keep a whole matrix alive for one slow client."""
    parcels = {client: Parcel(version, refusal=reason) for client, reason in updates.dropped.items()}
    for client, row in zip(updates.ids, updates.matrix, strict=True):
        beside = updates.metrics.get(client, {}), updates.statistics.get(client, {}), updates.memories.get(client)
        parcels[client] = Parcel(version, row.clone(), "", updates.samples.get(client), *beside)
    return parcels


def updates_of(parcels: Mapping[int, Parcel], like: Tensor) -> Updates:
    """In order of id. `like` is the model's vector."""
    rows = {client: parcel.row for client, parcel in sorted(parcels.items()) if parcel.row is not None}
    kept = {client: parcels[client] for client in rows}
    return Updates(
        list(rows),
        torch.stack(list(rows.values())) if rows else like.new_empty(0, len(like)),
        samples={client: parcel.samples for client, parcel in kept.items() if parcel.samples is not None},
        metrics={client: parcel.metrics for client, parcel in kept.items()},
        dropped={client: parcel.refusal for client, parcel in parcels.items() if client not in rows},
        statistics={client: parcel.statistics for client, parcel in kept.items() if parcel.statistics},
        memories={client: parcel.memory for client, parcel in kept.items() if parcel.memory is not None},
        versions=[parcel.version for parcel in kept.values()],
    )

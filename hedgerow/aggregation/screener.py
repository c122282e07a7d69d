"""Checks each reply alone, so that no malformed one can end a round or reach a rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from hedgerow.common.errors import excerpt

from .form import Reply
from .origin import Origin
from .stages import Malformed
from .updates import Updates

MAX_SAMPLES = 10**12

T = TypeVar("T")
U = TypeVar("U")
Decode = Callable[[object, int, int], torch.Tensor]
"""From a payload, its client and its version to the update. Raises `Malformed`."""


@dataclass
class Screener(Generic[T]):
    """One round's replies by client, at some step of being read, and why each client so far was dropped."""

    replies: Mapping[int, T]
    dropped: dict[int, str] = field(default_factory=dict)

    @property
    def kept(self) -> dict[int, T]:
        return {client: reply for client, reply in self.replies.items() if client not in self.dropped}

    def read(self, read: Callable[[T], U]) -> "Screener[U]":
        """The next step: what `read` makes of each reply. If it raises `Malformed`, every step drops that client."""
        results = {}
        for client, reply in self.kept.items():
            try:
                results[client] = read(reply)
            except Malformed as reason:
                self.dropped[client] = str(reason)
        return Screener(results, self.dropped)


def screen(
    replies: Screener[Reply], origins: Mapping[int, Origin], versions: Mapping[int, int], decode: Decode | None = None
) -> Updates:
    """The replies that have their model's form, as a matrix. A `Stepper` then drops the rows that are not finite.

    Args:
        replies: Each is emptied as its row is written, so that a round need not be in memory twice.
        origins: The models that were sent, by version.
        versions: The server's record of which model it sent to each client.
        decode: The stages' server halves, if updates travel as their payloads.
    """
    any_origin, kept = next(iter(origins.values())), replies.kept
    matrix = np.empty((len(kept), any_origin.layout.size), any_origin.precision)
    rows = iter(matrix)

    def write(client: int) -> None:
        reply, origin = kept[client], origins[versions[client]]
        if decode:
            reply.arrays, reply.is_delta = origin.layout.arrays(decode(reply.payload, client, versions[client])), True
        origin.write_update(origin.form.check(reply), next(rows))
        reply.arrays, reply.payload = {}, None

    ids = list(Screener({client: client for client in kept}, replies.dropped).read(write).kept)
    written = torch.from_numpy(matrix[: len(ids)])
    return Updates(ids, written, claims(replies), dropped=replies.dropped, versions=[versions[c] for c in ids])


def claims(replies: Screener[Reply]) -> dict[int, float]:
    """The sample count of each client that gave one."""
    return {client: reply.samples for client, reply in replies.kept.items() if reply.samples is not None}


def sample_count(claim: Any, *, whole: bool = False) -> float | None:
    """A client's claim, if it is a count that could be true."""
    if claim is None:
        return None
    if not (isinstance(claim, int | float | np.number) and 0 < claim <= MAX_SAMPLES) or (whole and float(claim) % 1):
        raise Malformed(f"its sample count is {excerpt(claim, 40)}")
    return float(claim)

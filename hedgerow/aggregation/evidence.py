"""What each client has added to the model, summed over a run."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.numerics.geometry import quotient
from hedgerow.strategies.state import entries_under, prefixed

log = logging.getLogger(__name__)

VERSION = 1
DEFAULT_MEGABYTES = 100.0
# The fit costs the cube of the number of rows.
_MOST_FITTED = 512


class Round(NamedTuple):
    """A step that the rule has proposed."""

    ids: Sequence[int]
    rows: Tensor
    aggregate: Tensor
    trust: np.ndarray
    gain: float
    """How far the model moves, in the end, for each unit of the aggregate."""
    model: Tensor
    layers: Mapping[str, slice]


class Evidence:
    """A float32 vector for each client, and the weights before the first recorded round.

    Together they take at most `megabytes`. Past that, only the model's first values are kept, for every client alike.
    """

    def __init__(self, megabytes: float = DEFAULT_MEGABYTES) -> None:
        self.megabytes = megabytes
        self.sums: dict[int, Tensor] = {}
        self.origin = torch.zeros(0)
        self.sizes: dict[str, int] = {}
        """Of each trained tensor, in the order of the columns."""
        self.rounds = 0
        self.names: dict[int, str] = {}
        """What a Flower app calls each node, where that is not its id."""

    def add(self, step: Round) -> None:
        sizes = {key: columns.stop - columns.start for key, columns in step.layers.items()}
        if not self.rounds or sizes != self.sizes:
            if self.rounds:
                log.warning("The model's arrays have changed, so the evidence starts afresh.")
            self.sums, self.origin, self.sizes, self.rounds = {}, step.model.to(torch.float32, copy=True), sizes, 0
        self._make_room(step.ids, step.rows.device)
        factors, exact = coefficients(step.rows, step.aggregate, step.trust)
        # A row may hold a huge value that a median ignored, and that would drown the rest of its record.
        most = 0.0 if exact else float(step.aggregate.abs().max())
        for client, row, factor in zip(step.ids, step.rows[:, : len(self.origin)], factors.tolist(), strict=True):
            if exact:
                self.sums[client].add_(row, alpha=factor * step.gain)
            else:
                self.sums[client].add_((row * factor).clamp_(-most, most), alpha=step.gain)
        self.rounds += 1

    def _make_room(self, ids: Sequence[int], device: torch.device) -> None:
        newcomers = [client for client in ids if client not in self.sums]
        width = int(self.megabytes * 1e6 / 4 / (len(self.sums) + len(newcomers) + 1))
        if width < len(self.origin):
            if len(self.origin) == sum(self.sizes.values()):
                log.warning("The evidence has reached %g MB, so it covers only the first layers.", self.megabytes)
            # A tenth to spare, so that not every newcomer costs a copy of all the rest.
            width = max(width * 9 // 10, 1)
            self.origin = self.origin[:width].clone()
            for client, own in self.sums.items():
                self.sums[client] = own[:width].clone()
        if self.origin.device != device:
            self.origin, self.sums = self.origin.to(device), {k: own.to(device) for k, own in self.sums.items()}
        self.sums |= {client: torch.zeros_like(self.origin) for client in newcomers}

    def state(self) -> dict[str, Tensor]:
        if not self.rounds:
            return {}
        notes = {"version": VERSION, "rounds": self.rounds, "sizes": self.sizes, "names": self.names}
        text = torch.frombuffer(bytearray(json.dumps(notes).encode()), dtype=torch.uint8)
        return {"notes": text, "origin": self.origin} | prefixed("sum.", {str(k): s for k, s in self.sums.items()})

    def restore(self, state: Mapping[str, Tensor]) -> None:
        if not state:
            self.sums, self.rounds = {}, 0
            return
        notes = json.loads(state["notes"].cpu().numpy().tobytes())
        if notes["version"] > VERSION:
            raise InputError("a newer Hedgerow wrote this evidence; upgrade it")
        self.rounds, self.sizes, self.origin = notes["rounds"], notes["sizes"], state["origin"]
        self.names = {int(client): name for client, name in notes["names"].items()}
        self.sums = {int(client): own.clone() for client, own in entries_under("sum.", state).items()}


def coefficients(rows: Tensor, aggregate: Tensor, trust: np.ndarray) -> tuple[np.ndarray, bool]:
    """The multiple of each row that the aggregate holds, and whether those explain it exactly.

    They are found by least squares, so that no rule has to say. That is exact for a rule that clips, weighs, mixes
    or picks whole rows. For one that works on each coordinate, or adds a memory, it is the nearest such combination.
    """
    values = aggregate.cpu().numpy()
    block = max(len(values) // max(512, 8 * len(rows)), 1)
    # The aggregate's largest value in each block. Random columns would miss a sparse update.
    blocks = np.abs(values[: len(values) // block * block]).reshape(-1, block)
    columns = blocks.argmax(axis=1) + block * np.arange(len(blocks))
    sample, wanted = rows[:, torch.from_numpy(columns)].cpu().numpy().astype(float), values[columns].astype(float)
    scales = np.linalg.norm(sample, axis=1)
    units = sample * quotient(np.ones_like(scales), scales)[:, None]
    # Where the sample cannot tell rows apart, the rule's own word on them decides.
    parts = guess = np.minimum(trust * scales, 3 * np.median(scales) * trust)
    if len(rows) <= _MOST_FITTED and (size := wanted @ wanted):
        gram, pull, identity = units @ units.T, units @ (wanted - guess @ units), np.eye(len(rows))
        parts = guess + np.linalg.solve(gram + 1e-9 * identity, pull)
        if (unexplained := np.square(wanted - parts @ units).sum() / size) < 1e-9:
            # What rounding gives to a row that the rule dropped must not count, since that row may be huge elsewhere.
            return quotient(parts * (np.square(parts) > 1e-9 * size), scales), True
        parts = guess + np.linalg.solve(gram + unexplained * identity, pull)
    return quotient(parts.clip(0), scales), False

"""What a rule remembers about each client."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The clients seen longest ago are forgotten, which bounds memory and checkpoints.
CAPACITY = 4096


class Ledger:
    """A row of numbers for each client."""

    def __init__(self) -> None:
        self.rows: dict[int, np.ndarray] = {}

    @classmethod
    def under(cls, key: str, state: Mapping[str, Any]) -> "Ledger":
        """The ledger in a rule's state: as a step left it, as a checkpoint gave it back, or a new one."""
        if key in state:
            return state[key]
        ledger = cls()
        if f"{key}.ids" in state:
            ledger._write(state[f"{key}.ids"].tolist(), state[f"{key}.rows"].cpu().numpy())
        return ledger

    def read(self, ids: Sequence[int], defaults: np.ndarray) -> np.ndarray:
        """Each client's row, or its row of `defaults` if it has none."""
        return np.array([self.rows.get(k % 2**64, default) for k, default in zip(ids, defaults, strict=True)])

    def _write(self, ids: Sequence[int], rows: np.ndarray) -> None:
        for client, row in zip(ids, rows, strict=True):
            self.rows.pop(client % 2**64, None)
            self.rows[client % 2**64] = row.copy()
        while len(self.rows) > max(CAPACITY, len(ids)):
            del self.rows[next(iter(self.rows))]

    def written(self, ids: Sequence[int], rows: np.ndarray) -> "Ledger":
        """A ledger with these rows, with this one left as it is."""
        ledger = Ledger()
        ledger.rows = dict(self.rows)
        ledger._write(ids, rows)
        return ledger

    def state(self) -> dict[str, Tensor]:
        # Flower's node ids fill 64 bits.
        ids = np.array(list(self.rows), np.uint64).view(np.int64)
        return {"ids": torch.from_numpy(ids), "rows": torch.from_numpy(np.array(list(self.rows.values())))}

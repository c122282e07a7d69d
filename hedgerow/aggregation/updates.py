"""One round's updates as a matrix, with the clients that were left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hedgerow.numerics.columns import LIMIT

NOT_FINITE = "its update is not finite"


@dataclass
class Updates:
    ids: list[int]
    matrix: Tensor
    """Row k is the update of client ids[k]."""
    samples: Mapping[int, float] = field(default_factory=dict)
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    dropped: dict[int, str] = field(default_factory=dict)
    statistics: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """The buffers outside the matrix that each client has moved."""
    memories: dict[int, Tensor] = field(default_factory=dict)
    """What the algorithm and the stages now remember for each client."""
    versions: list[int] = field(default_factory=list)
    """For each row, the round whose model it was trained on and is relative to. Empty if that is this round's."""

    def without(self, reasons: dict[int, str]) -> "Updates":
        if not reasons:
            return self
        rows = [row for row, client in enumerate(self.ids) if client not in reasons]
        ids, versions = [self.ids[row] for row in rows], self.versions and [self.versions[row] for row in rows]
        return replace(self, ids=ids, versions=versions, matrix=self.matrix[rows], dropped=self.dropped | reasons)

    def finite(self) -> "Updates":
        """Without the rows that hold NaN, infinity or, in float64, anything beyond float32's range."""
        suspects = range(len(self.ids))
        if self.matrix.dtype == torch.float32:
            # A sum is the cheapest full pass. It also overflows on huge finite values, which get a second look.
            suspects = (~self.matrix.sum(dim=1).isfinite()).nonzero().flatten().tolist()
        return self.without(
            {self.ids[row]: NOT_FINITE for row in suspects if not self.matrix[row].abs().max() <= LIMIT}
        )

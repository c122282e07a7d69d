"""The base of the rules that compare updates with the server's own."""

from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.rule import Rule


class Trusting(Rule):
    """In a run, the server trains on `samples` trusted rows. On a bare matrix, set `reference` before each call."""

    compares_pairs = False
    withholds_samples: ClassVar[bool] = False
    """Whether its samples are taken out of the clients' data, and not just copied from it."""

    samples: PositiveInt = 100
    every_class: bool = True
    """Whether the samples must hold each class of the task."""

    @property
    def trusted_samples(self) -> int:
        return self.samples

    @property
    def reference(self) -> Tensor | None:
        """The server's own update."""
        return self._round_context.server.update() if self._round_context.server else vars(self).get("_reference")

    @reference.setter
    def reference(self, update: Tensor | None) -> None:
        self._reference = update

    def reference_for(self, updates: Tensor, context: RoundContext) -> Tensor:
        """In float64, on the updates' device. It is zero if the server's own training has diverged."""
        reference = context.server.update() if context.server else self.reference
        if reference is None or tuple(reference.shape) != updates.shape[1:]:
            raise InputError(f"{self.name} needs the server's own update of {updates.shape[1]} values, as `reference`")
        own = torch.as_tensor(reference).to(updates.device, torch.float64)
        return own.where(own.isfinite().all(), 0)

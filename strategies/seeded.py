"""The base of rules that draw random numbers."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow.common.randomness import Purpose, stream
from hedgerow.strategies.rule import Rule
from hedgerow.strategies.state import Remembered

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class SeededRule(Rule):
    seed: Seed = 0
    draws = Remembered(int)

    def next_stream(self) -> np.random.Generator:
        self.draws += 1
        return stream(self.key, Purpose.RULE, 0, self.draws)

    def state(self) -> dict[str, Tensor]:
        return {"draws": torch.tensor([self.draws])}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.draws = int(state["draws"])


def some_columns(rows: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """`count` columns drawn without replacement, or all if there are no more."""
    if count >= rows.shape[1]:
        return rows
    return rows[:, torch.from_numpy(np.sort(random.choice(rows.shape[1], count, replace=False))).to(rows.device)]

"""What rules need to draw random numbers."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow.common.randomness import Purpose, stream
from hedgerow.strategies.rule import Rule
from hedgerow.strategies.state import State

Seed = Annotated[int, Field(ge=0, lt=2**32)]


def next_draw(rule: Rule, state: State) -> tuple[np.random.Generator, State]:
    """A generator for this step, and the state after it."""
    draws = int(state.get("draws", 0)) + 1
    return stream(rule.key, Purpose.RULE, 0, draws), {"draws": torch.tensor([draws])}


def some_columns(rows: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """`count` columns drawn without replacement, or all if there are no more."""
    if count >= rows.shape[1]:
        return rows
    return rows[:, torch.from_numpy(np.sort(random.choice(rows.shape[1], count, replace=False))).to(rows.device)]

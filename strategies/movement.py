"""Running sums of the model's steps, in float64, with a row for each length of memory."""

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.devices import to_device
from hedgerow.common.errors import InputError
from hedgerow.strategies.state import State


def movements_in(state: State, updates: Tensor, memories: np.ndarray, rule: str) -> Tensor:
    if "movements" not in state:
        return updates.new_zeros(len(memories), updates.shape[1], dtype=torch.float64)
    if (known := state["movements"].shape[1]) != updates.shape[1]:
        raise InputError(f"{rule} remembers updates of {known} values, but got {updates.shape[1]}")
    return state["movements"].to(updates.device)


def moved_on(movements: Tensor, step: Tensor, memories: np.ndarray) -> dict[str, Tensor]:
    return {"movements": torch.addcmul(step.double(), to_device(memories[:, None], step.device), movements)}

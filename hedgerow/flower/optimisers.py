"""The memory of Flower's server optimisers, which they keep in public attributes and never save."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from torch import Tensor

from hedgerow.common.errors import InputError
from hedgerow.strategies.state import entries_under

from .arrays import values_of
from .wrappers import flower_classes

_MEMORY = ("m_t", "v_t", "momentum_vector", "current_weights")
# The older API's FedAvgM keeps the current model here.
_MODEL = "initial_parameters"


def has_optimiser(strategy: Any) -> bool:
    names = flower_classes(strategy)
    return "FedOpt" in names or ("FedAvgM" in names and strategy.server_opt)


def state_of(strategy: Any) -> dict[str, Tensor]:
    if not has_optimiser(strategy):
        return {}
    memory = {name: getattr(strategy, name, None) for name in _MEMORY}
    if "FedAvgM" in flower_classes(strategy) and getattr(strategy, _MODEL, None):
        memory[_MODEL] = parameters_to_ndarrays(getattr(strategy, _MODEL))
    state: dict[str, Tensor] = {}
    for name, arrays in memory.items():
        keyed = arrays.items() if isinstance(arrays, dict) else enumerate(arrays or [])
        kind = "key" if isinstance(arrays, dict) else "place"
        state |= {f"{name}.{kind}.{key}": torch.from_numpy(np.array(array)) for key, array in keyed}
    return state


def restore(strategy: Any, state: Mapping[str, Tensor]) -> None:
    for name in {key.partition(".")[0] for key in state}:
        if name not in (*_MEMORY, _MODEL) or not hasattr(strategy, name):
            raise InputError(f"this state holds an optimiser's {name}, which {strategy!r} does not have")
    for name in (*_MEMORY, _MODEL):
        keyed = {key: value.numpy().copy() for key, value in entries_under(f"{name}.key.", state).items()}
        placed = entries_under(f"{name}.place.", state)
        listed = [placed[str(place)].numpy().copy() for place in range(len(placed))]
        if listed and name in ("current_weights", _MODEL):
            # The older server starts from these, and its optimiser must step from the same model.
            setattr(strategy, _MODEL, ndarrays_to_parameters(listed))
        if name != _MODEL and (keyed or listed):
            setattr(strategy, name, keyed or listed)


def replace_copies(strategy: Any, made: Mapping[str, Array], taken: Mapping[str, Array]) -> None:
    """An optimiser that keeps the model that it `made` must take its next step from the one `taken` in its place."""
    contents = [array.data for array in made.values()]
    for name, own in list(vars(strategy).items()):
        if isinstance(own, ArrayRecord) and [array.data for array in own.values()] == contents:
            setattr(strategy, name, ArrayRecord(dict(taken)))
        elif isinstance(own, Parameters) and own.tensors == contents:
            setattr(strategy, name, Parameters([array.data for array in taken.values()], own.tensor_type))
        elif isinstance(own, list | dict) and _holds(list(own.values()) if isinstance(own, dict) else own, made):
            values = [values_of(array).copy() for array in taken.values()]
            setattr(strategy, name, dict(zip(own, values, strict=True)) if isinstance(own, dict) else values)


def _holds(own: list[Any], arrays: Mapping[str, Array]) -> bool:
    if len(own) != len(arrays) or not all(isinstance(one, np.ndarray | np.generic) for one in own):
        return False
    return all(np.array_equal(one, values_of(array)) for one, array in zip(own, arrays.values(), strict=True))

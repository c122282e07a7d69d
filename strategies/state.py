"""What a rule carries from round to round."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

State = Mapping[str, Any]
"""Neither the mapping nor its values are ever written to: a step returns a new one."""


def flattened(state: State) -> dict[str, Tensor]:
    """A value with a `state` of its own, such as a ledger, gives its entries under its key."""
    flat = {}
    for key, value in state.items():
        if value is not None:
            flat |= prefixed(f"{key}.", value.state()) if hasattr(value, "state") else {key: value}
    return flat


def entries_under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: value for key, value in state.items()}

"""What a rule carries from round to round."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from hedgerow.common.errors import InputError

State = Mapping[str, Any]
"""Neither the mapping nor its values are ever written to: a step returns a new one."""


def flattened(state: State) -> dict[str, Tensor]:
    """A value with a `state` of its own, such as a ledger, gives its entries under its key."""
    flat = {}
    for key, value in state.items():
        if not isinstance(key, str):
            raise InputError(f"the keys of a rule's state must be text to be checkpointed; write str({key!r})")
        if value is not None:
            flat |= prefixed(f"{key}.", value.state()) if hasattr(value, "state") else {key: value}
    return flat


def copied(state: Any) -> Any:
    """For a plugin, whose step may write to its tensors after all, and may then be refused."""
    if type(state) is dict:
        return {key: copied(value) for key, value in state.items()}
    if type(state) in (tuple, list):
        return type(state)(map(copied, state))
    return state.clone() if isinstance(state, Tensor) else state


def entries_under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: value for key, value in state.items()}


def with_rows(state: State, prefix: str, ids: Sequence[int], rows: Tensor) -> dict[str, Tensor]:
    """The state with these clients' vectors replaced, each under the prefix and its id. Other clients keep theirs."""
    keys = [f"{prefix}{client}" for client in ids]
    # Views would keep a whole matrix alive for one absent client.
    some_absent = any(key.startswith(prefix) for key in state.keys() - keys)
    return {**state, **{key: row.clone() if some_absent else row for key, row in zip(keys, rows, strict=True)}}

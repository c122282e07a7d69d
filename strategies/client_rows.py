"""A vector for each client, kept in a rule's state under a prefix and the client's id."""

from collections.abc import Sequence

from torch import Tensor

from hedgerow.strategies.state import State


def with_rows(state: State, prefix: str, ids: Sequence[int], rows: Tensor) -> dict[str, Tensor]:
    """The state with these clients' vectors replaced. The other clients keep theirs."""
    keys = [f"{prefix}{client}" for client in ids]
    # Views would keep a whole matrix alive for one absent client.
    some_absent = any(key.startswith(prefix) for key in state.keys() - keys)
    return {**state, **{key: row.clone() if some_absent else row for key, row in zip(keys, rows, strict=True)}}

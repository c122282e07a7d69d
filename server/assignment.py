"""What a round asks of its clients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from hedgerow.models.state import Values
from hedgerow.strategies import Rule


@dataclass
class Assignment:
    round: int
    """Also the version of the model in `values`."""
    clients: Sequence[int]
    values: Values
    rate: float
    memories: Mapping[int, Tensor]
    """The algorithm's and the stages', for each client that has one."""
    broadcast: Tensor | None
    rule: Rule
    """For the adversary, who knows the defence."""

"""What the round loop drives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hedgerow.aggregation.step import Outcome
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.plan import Plan
from hedgerow.models.state import Values

Abandonable = Callable[[], AbstractContextManager[None]]
"""Marks work that changes no state, so that a stop can end it at any point."""


@dataclass
class Played:
    """One round."""

    clients: Sequence[int] = ()
    outcome: Outcome = field(default_factory=Outcome)
    attackers: Sequence[int] = ()
    extras: dict[str, Any] = field(default_factory=dict)
    """More for the round's record."""
    costs: dict[str, list[int]] | None = None


class Solver:
    """Owns the model, and takes it a round further. The usual one asks clients and applies the rule."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.values = plan, plan.state.initial_values()

    def play(self, number: int, federation: Any, abandonable: Abandonable) -> Played:
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        """What it remembers beside `values`."""
        return {}

    def restore(self, state: Tensors) -> None:
        """The inverse of `state`."""

    def model_tensors(self) -> dict[str, Tensor]:
        """What the model file holds."""
        return self.plan.state.tensors(self.values)

    def undeclared_memory(self) -> str | None:
        """The name of a plugin that remembers something which `state` lacks."""
        return None


def stepped(values: Values, outcome: Outcome) -> Values:
    if outcome.change is None:
        return values
    return Values(values.weights + outcome.change, {**values.statistics, **outcome.statistics})

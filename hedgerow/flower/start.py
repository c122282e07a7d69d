"""`Strategy.start`, for a protected strategy and for a rule's own."""

from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from .defence import Defence


class CheckedStart(Strategy):
    """Tells the defence how long a round lasts, and refuses to return a model that no round trained."""

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *others: Any,
        **keywords: Any,
    ) -> Result:
        defence: Defence = self if isinstance(self, Defence) else self.protection  # pyright: ignore
        defence.begin_run(timeout)
        result = super().start(grid, initial_arrays, num_rounds, timeout, *others, **keywords)
        defence.require_training()
        return result

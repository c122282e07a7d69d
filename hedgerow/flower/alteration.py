"""A change to what a Flower client's training returns, whatever kind of client it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import Array, Context, RecordDict

from hedgerow.common import protocol
from hedgerow.common.errors import InputError

from .arrays import array_like, values_of

Arrays = dict[str, np.ndarray]

_ROUND_KEYS = (protocol.ROUND, "server_round", "current_round")


@dataclass
class Training:
    """One node's finished training."""

    context: Context
    round: int | None
    """The server's round, if its request says."""
    train_as: Callable[[Context], Arrays] | None
    """Answers the same request as another node would. None for a lone client object."""
    start: Arrays = field(default_factory=dict)
    """The point from which each of the returned arrays moved. Zero for one that the server did not send."""
    trained: Arrays = field(default_factory=dict)

    def changes(self, trained: Arrays | None = None) -> Arrays:
        trained = self.trained if trained is None else trained
        with np.errstate(all="ignore"):
            return {key: np.asarray(np.subtract(trained[key], start, dtype=float)) for key, start in self.start.items()}


class Alteration:
    """What to change in a client."""

    def applies(self, context: Context) -> bool:
        return True

    def check(self, kind: str, context: Context) -> None:
        """Raise to refuse a request of this type, before the client sees it."""

    def alter(self, training: Training) -> Arrays:
        """The arrays to send in place of the trained ones."""
        raise NotImplementedError

    def report(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What to send of a reply's metrics."""
        return dict(values)

    def check_loss(self) -> None:
        """Raise to withhold an evaluation in the older API, whose loss is no metric that `report` could leave out."""

    def filter(self, kind: str, content: RecordDict) -> None:
        """`report`, in place, for all that a message holds beside its trained arrays."""

    def altered(self, training: Training, sent: Arrays, stored: Mapping[str, Array]) -> dict[str, Array]:
        """`alter`, on arrays as Flower stores them."""
        training.trained = values_in(stored)
        for key, array in training.trained.items():
            if array.dtype.kind == "c":
                raise InputError(f"array {key!r} is complex; send its real and imaginary parts as arrays of their own")
            training.start[key] = sent[key] if key in sent and sent[key].shape == array.shape else np.zeros_like(array)
        return {key: array_like(stored[key], values) for key, values in self.alter(training).items()}


def values_in(stored: Mapping[str, Array]) -> Arrays:
    return {key: values_of(array) for key, array in stored.items()}


def round_in(*configs: Mapping[str, Any]) -> int | None:
    stated = [str(config[key]) for config in configs for key in _ROUND_KEYS if key in config]
    return next((int(number) for number in stated if number.isdecimal()), None)

"""A stage: what happens to an update between a client's training and the server's rule."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hedgerow.common.mistakes import own_methods
from hedgerow.common.spec import Component, Registry
from hedgerow.common.tensors import Tensors

UPDATE = "update"


class Malformed(Exception):
    """Why a reply is dropped."""


@dataclass(frozen=True)
class StageContext:
    """What a stage is told about one client's round. Nothing in it comes from the client's data."""

    client: int
    """The client's id."""
    round: int
    """Counted from 1."""
    rate: float
    """The round's learning rate."""
    model: Tensor
    """The trained values that the server sent, as one vector. Do not write to it."""
    layers: Mapping[str, slice]
    """Where each trained tensor lies in that vector, and in an update."""
    random: np.random.Generator
    """Keyed by seed, client and round. `send` and `receive` get the same draws, so they are no secret."""
    memory: Tensor
    """What the stage remembers for this client, from zero. Write to it in place, as with `add_`.

    It is empty unless the stage defines `memory_size`, and in `receive`.
    """


class Stage(Component):
    """A change to each update on its way to the rule, with a half on the client and a half on the server.

    A defence on the client's side defines `on_step` or `on_update`, which attackers skip. A form on the wire defines
    `send` and `receive`, which nobody can skip. PyTorch's, NumPy's and Python's generators are keyed in each hook.

    Examples:
        >>> class HalfPrecision(Stage):
        ...     def send(self, payload, context):
        ...         return {"update": payload["update"].half()}
        ...     def receive(self, payload, context):
        ...         return {"update": payload["update"].float()}
    """

    def memory_size(self, trained: int) -> int:
        """The length of `context.memory`, for a model with this many trained values.

        The server keeps and checkpoints each client's memory, so it travels with every request and reply.
        """
        return 0

    def on_step(self, descent: Tensor, weights: Tensor, context: StageContext) -> None:
        """On an honest client: alter, in place, minus the gradient that a local step took at these weights."""

    def on_update(self, update: Tensor, context: StageContext) -> None:
        """On an honest client: alter the finished update in place."""

    def send(self, payload: Tensors, context: StageContext) -> Tensors:
        """On every client: what to send in place of `payload`, which for the first stage is `{"update": vector}`.

        The names, shapes and types must be the same every time. The server accepts no others, and nothing larger.
        """
        return payload

    def receive(self, payload: Tensors, context: StageContext) -> Tensors:
        """On the server: undo `send`. The values may be an attacker's; raise `Malformed` to drop the reply."""
        return payload

    @classmethod
    def defines(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Stage, hook)

    @classmethod
    def _idle_hooks(cls) -> dict[str, str]:
        if not any(map(cls.defines, ("on_step", "on_update", "send", "receive"))):
            return dict.fromkeys(own_methods(cls), "a stage acts in on_step, on_update, or send and receive")
        reason = "a stage cannot send without receive, and a defence alters the update in on_update"
        return {} if cls.defines("receive") else {"send": reason}


STAGES = Registry[Stage]("stage")

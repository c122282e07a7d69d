"""What a protected strategy keeps, and what it does alike in both of Flower's APIs."""

from collections.abc import Callable, Collection, Mapping
from statistics import median
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from flwr.app import Array, MessageType
from torch import Tensor

from hedgerow.aggregation.step import Outcome
from hedgerow.aggregation.updates import NOT_FINITE
from hedgerow.common.errors import InputError
from hedgerow.strategies.state import entries_under, prefixed

from . import optimisers
from .choices import RuleSource, text_in, text_tensor
from .defence import STATE_VERSION, Defence
from .replies import Reply, majority
from .wrappers import too_little_noise

Result = TypeVar("Result", bound=tuple[Any, Any])


class Average(NamedTuple):
    arrays: dict[str, Array] | None
    nodes: list[int]
    """Those whose updates the rule saw."""
    is_flowers: bool
    """Whether to let Flower take this same mean of them. An adaptive optimiser magnifies a difference in rounding."""


class Protection(Defence):
    """The defence inside one strategy.

    A round passes through it twice. Outside the strategy's own methods, `admit` keeps bad replies from the app's code.
    Beneath them, `average` takes the place of the mean.
    """

    original: Any
    """The app's own object."""
    strategy: Any
    """The one that averages: the same, unless it is `wrapped` in one of Flower's privacy wrappers."""
    wrapped: bool
    overridden: bool
    """Whether code other than Flower's averaging reads the training replies."""

    def __init__(self, rule: RuleSource, **options: Any) -> None:
        super().__init__(rule, **options)
        self.requests: dict[str, list[Any]] = {}
        self.names: dict[int, Any] = {}
        """What the app calls each node, where that is not its id."""
        self._dropped: Mapping[int, str] = {}
        self._proposed: Outcome | None = None
        self._last_round = self._restored_round = self._offset = self._admitted = 0

    @property
    def is_fedavg(self) -> bool:
        return self.rule.linear

    def check_noise(self, wrapper: Any, strategy: Any = None) -> None:
        super().check_noise(wrapper)
        if wrapper and optimisers.has_optimiser(strategy or self.strategy):
            raise too_little_noise(wrapper, "a server optimiser's step")

    def start_round(self, server_round: int, arrays: Mapping[str, Array]) -> int:
        """Returns the round's number. Flower counts from 1 again after a restart, which an optimiser must not."""
        if self._restored_round:
            self._offset, self._restored_round = max(self._restored_round + 1 - server_round, 0), 0
        self.begin_round(arrays)
        return self.numbered(server_round)

    def numbered(self, server_round: int) -> int:
        return server_round + self._offset

    def admit(self, replies: Mapping[int, Reply]) -> tuple[list[str] | None, dict[int, str]]:
        """The arrays' usual order, and why each reply that `average` would drop for its arrays is dropped.

        If that is most of them, none is: the app's own code may be about to unpack them.
        """
        form, dropped = self.fitting(replies)
        for key in form.shapes:
            counts = {n: int((~np.isfinite(r.arrays[key])).sum()) for n, r in replies.items() if n not in dropped}
            usual = majority(counts.values()) or 0
            dropped |= {node: NOT_FINITE for node, count in counts.items() if count > usual}
        return (list(form.shapes), dropped) if 2 * len(dropped) < len(replies) else (None, {})

    def run_round(
        self, server_round: int, admitted: int, dropped: Mapping[int, str], own: Callable[[], Result]
    ) -> Result:
        """Call the strategy's own aggregation, and keep the rule's new state if that gives a model."""
        self._dropped, self._proposed, self._admitted = dropped, None, admitted
        result = own()
        outcome = self._proposed or Outcome(dropped=dict(dropped), skipped="the strategy aggregated nothing")
        if result[0] is not None and self._proposed is None and admitted:
            raise InputError(
                f"{self.strategy!r} made a model without calling its parent's aggregation, so the rule was bypassed"
            )
        if result[0] is None and not outcome.skipped:
            outcome.refuse("the strategy refused the round")
        outcome.trust = {self.names.get(node, node): share for node, share in outcome.trust.items()}
        outcome.dropped = {self.names.get(node, node): reason for node, reason in sorted(outcome.dropped.items())}
        self._last_round = server_round
        self.end_round(server_round, outcome)
        return result

    def average(
        self, server_round: int, replies: Mapping[int, Reply], dropped: Mapping[int, str], passed: int
    ) -> Average:
        """`replies` are in order of arrival, which the rule does not see. `passed` counts the unreadable ones too."""
        # A reply that the app's own code chose to leave out is not a missing one.
        wanted = self.asked[MessageType.TRAIN] - max(self._admitted - passed, 0)
        self.quorum = self.choices.needed(MessageType.TRAIN, wanted)
        dropped = {node: reason for node, reason in {**dropped, **self._dropped}.items() if node not in replies}
        # An optimiser subtracts arrays, which booleans refuse and unsigned numbers get wrong.
        optimises = optimisers.has_optimiser(self.strategy)
        arrays, self._proposed = self.propose_arrays(server_round, dict(sorted(replies.items())), dropped, optimises)
        used = {node: reply for node, reply in replies.items() if node in self._proposed.trust}
        return Average(arrays, list(used), arrays is not None and optimises and self._is_flowers_mean(used.values()))

    def _is_flowers_mean(self, replies: Collection[Reply]) -> bool:
        weights = [reply.weight or 0 for reply in replies]
        heaviest = self.weight_cap * median(weights) if self.weighted else min(weights)
        forms = {
            tuple((key, array.dtype, reply.stored[key].dtype) for key, array in reply.arrays.items())
            for reply in replies
        }
        plain = len(forms) == 1 and not any(reply.is_delta for reply in replies)
        return self.rule.linear and plain and 0 < max(weights) <= heaviest

    def saved(self) -> dict[str, Tensor]:
        """The rule's memory and secret seed, and the optimiser's memory, for `safetensors.torch.save_file`."""
        state = prefixed("defence.", self.state()) | prefixed("strategy.", optimisers.state_of(self.strategy))
        state |= {"version": torch.tensor(STATE_VERSION), "round": torch.tensor(self._last_round)}
        state["rule"] = text_tensor(self.rule.name)
        return {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `state`. Rounds count on from the saved one."""
        if "version" not in state or not 1 <= int(state["version"]) <= STATE_VERSION:
            raise InputError("this is not the state of a protected strategy, or a newer Hedgerow saved it")
        if (name := text_in(state["rule"])) != self.rule.name:
            raise InputError(f"this state was saved under the rule {name}, not {self.rule.name}")
        optimisers.restore(self.strategy, entries_under("strategy.", state))
        self.restore(entries_under("defence.", state))
        self._last_round = self._restored_round = int(state["round"])


class Protected:
    """The first base of a protected strategy's class."""

    protection: Protection

    def __getattr__(self, name: str) -> Any:
        # Only for names that the strategy lacks, so that an app's own `state` is not hidden.
        if hasattr(super(), "__getattr__"):
            try:
                return super().__getattr__(name)  # pyright: ignore[reportAttributeAccessIssue]
            except AttributeError:
                pass
        if offered := {"outcome": "outcome", "rule": "rule", "state": "saved", "restore": "load"}.get(name):
            return getattr(self.protection, offered)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"protect({type(self).__name__.removeprefix('Protected')}, {self.protection.describe_rule()})"

"""What a protected strategy keeps, and what it does alike in both of Flower's APIs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from flwr.app import Array, MessageType
from torch import Tensor

from hedgerow.aggregation.form import Reply, commonest
from hedgerow.aggregation.screener import Screener
from hedgerow.aggregation.step import Outcome
from hedgerow.aggregation.updates import NOT_FINITE
from hedgerow.common.errors import InputError
from hedgerow.strategies.earlier import as_stored
from hedgerow.strategies.state import entries_under, prefixed

from . import optimisers
from .choices import text_in, text_tensor
from .compressed_link import CompressedLink
from .defence import STATE_VERSION, Defence
from .wrappers import noisy_caller, refuse_privacy_wrapper, too_little_noise

T = TypeVar("T")
Result = TypeVar("Result", bound=tuple[Any, Any])


class Average(NamedTuple):
    arrays: dict[str, Array] | None
    used: list[Any]
    """The replies whose updates the rule saw."""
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

    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self.link: CompressedLink | None = None
        self.exchanges: dict[str, Any] = {}
        """Under compression, what went out with the last requests of each kind."""
        self._screened: Screener[Any] = Screener({})
        self._proposed: Outcome | None = None
        self._last_round = self._restored_round = self._offset = 0

    @property
    def is_fedavg(self) -> bool:
        return self.rule.linear

    def check_noise(self, wrapper: Any, strategy: Any = None) -> None:
        super().check_noise(wrapper)
        if wrapper and optimisers.has_optimiser(strategy or self.strategy):
            raise too_little_noise(wrapper, "a server optimiser's step")

    def compressing(self) -> CompressedLink:
        refuse_privacy_wrapper(noisy_caller())
        assert self.link
        return self.link

    def compressed(self, strategy: Any, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The model that the nodes will rebuild, in place of the strategy's new one."""
        model = self.compressing().leave(arrays)
        optimisers.replace_copies(strategy, arrays, model)
        return model

    def start_round(self, server_round: int, arrays: Mapping[str, Array]) -> int:
        """Returns the round's number. Flower counts from 1 again after a restart, which an optimiser must not."""
        if self._restored_round:
            self._offset, self._restored_round = max(self._restored_round + 1 - server_round, 0), 0
        self.begin_round(arrays)
        return self.numbered(server_round)

    def numbered(self, server_round: int) -> int:
        return server_round + self._offset

    def admit(self, replies: Screener[Reply]) -> list[str] | None:
        """Drop the replies that `average` would drop for their arrays, and return the arrays' usual order.

        If that is most of them, none is dropped: the app's own code may be about to unpack them.
        """
        trial = Screener(replies.kept)
        form = self.fit_to_form(trial)
        for key in form.shapes:
            counts = {node: int((~np.isfinite(reply.arrays[key])).sum()) for node, reply in trial.kept.items()}
            usual = commonest(counts.values()) or 0
            trial.dropped |= {node: NOT_FINITE for node, count in counts.items() if count > usual}
        if 2 * len(trial.dropped) >= len(trial.replies):
            return None
        replies.dropped |= trial.dropped
        return list(form.shapes)

    def run_round(self, server_round: int, screened: Screener[Any], own: Callable[[], Result]) -> Result:
        """Call the strategy's own aggregation, and keep the rule's new state if that gives a model."""
        self._screened, self._proposed = Screener(dict.fromkeys(screened.kept), screened.dropped), None
        result = own()
        outcome = self._proposed or Outcome(dropped=screened.dropped, skipped="the strategy aggregated nothing")
        if result[0] is not None and self._proposed is None and screened.kept:
            raise InputError(
                f"{self.strategy!r} made a model without calling its parent's aggregation, so the rule was bypassed"
            )
        if result[0] is None and not outcome.skipped:
            outcome.refuse("the strategy refused the round")
        self._last_round = server_round
        self.end_round(server_round, outcome)
        return result

    def average(self, server_round: int, passed: Screener[T], read: Callable[[T], Reply]) -> Average:
        """In place of the mean of the replies that the strategy's own code has passed on, in order of arrival."""
        # A reply that the app's own code chose to leave out is not a missing one.
        left_out = max(len(self._screened.kept) - len(passed.kept), 0)
        self.quorum = self.choices.needed(MessageType.TRAIN, self.asked[MessageType.TRAIN] - left_out)
        kept = (replies := passed.read(read)).kept
        replies.dropped |= {node: reason for node, reason in self._screened.dropped.items() if node not in kept}
        # An optimiser subtracts arrays, which booleans refuse and unsigned numbers get wrong.
        optimises = optimisers.has_optimiser(self.strategy)
        arrays, self._proposed = self.propose_arrays(server_round, replies, optimises)
        used = [node for node in kept if node in self._proposed.trust]
        is_flowers = arrays is not None and optimises and self._is_flowers_mean([kept[node] for node in used])
        return Average(arrays, [passed.replies[node] for node in used], is_flowers)

    def _is_flowers_mean(self, replies: list[Reply]) -> bool:
        claims = [reply.samples or 0 for reply in replies]
        uncapped = self.capped(claims) == claims if self.weighted else len(set(claims)) == 1
        plain = len({tuple(reply.storage.items()) for reply in replies}) == 1 and not any(r.is_delta for r in replies)
        return self.rule.linear and plain and uncapped and any(claims)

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
        name, stored = text_in(state["rule"]), as_stored(self.rule, entries_under("defence.rule.", state))
        # Release 0.2.0 called server-gains `validated`.
        if name not in (stored.name, stored.name.replace("server-gains", "validated")):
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

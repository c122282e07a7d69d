"""One round of a Flower app: from the nodes' arrays, through screening and the rule, to the new arrays."""

import json
import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.app import Array, Message, MessageType
from torch import Tensor

from hedgerow.aggregation.form import Form, Reply
from hedgerow.aggregation.screener import Screener, claims, screen
from hedgerow.aggregation.step import Outcome, Stepper
from hedgerow.aggregation.updates import Updates
from hedgerow.common.errors import InputError, unknown
from hedgerow.numerics.columns import LIMIT
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.earlier import as_stored
from hedgerow.strategies.state import entries_under, prefixed

from .arrays import values_of
from .choices import Choices, text_in, text_tensor
from .flat import FlatModel
from .messages import match_replies
from .replies import only_reply
from .running_statistics import running_statistics
from .server_data import AppData, ServerLoss, ServerUpdate
from .structure import respect_structure
from .wrappers import noisy_caller, too_little_noise

log = logging.getLogger("flwr")

STATE_VERSION = 2

T = TypeVar("T")


class Defence(Stepper):
    """What `protect` and `RobustStrategy` share. Their arguments of these names are described there."""

    def __init__(
        self,
        choices: Choices,
        weighted: bool,
        weight_cap: float,
        buffers: Collection[str],
        server_update: ServerUpdate | None,
        server_loss: ServerLoss | None,
        server_momentum: float = 0.0,
    ) -> None:
        if not 0 <= server_momentum < 1 <= weight_cap:
            raise InputError("server_momentum must lie in [0, 1), and weight_cap be at least 1")
        super().__init__(choices.rule, weighted, weight_cap, choices.quorum or 1, server_momentum)
        self.choices, self.buffers, self.server_update, self.server_loss = choices, buffers, server_update, server_loss
        self._sent: dict[str, Array] = {}
        self._model: dict[str, np.ndarray] = {}
        self._shapes: Mapping[str, tuple[int, ...]] | None = None
        self._statistics: list[str] | None = None
        self.asked = {MessageType.TRAIN: 0, MessageType.EVALUATE: 0}
        self.requests: dict[str, list[Message]] = {}
        """The last ones of each kind, on the Message API."""
        self.names: dict[int, Any] = {}
        """What the app calls each node, where that is not its id."""
        self.begin_run(None)

    @property
    def is_fedavg(self) -> bool:
        """Whether to average all that FedAvg does. Otherwise buffers take the median, and whole numbers stay whole."""
        return self.rule.linear and self.weighted

    def begin_run(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._has_asked = self._has_trained = False

    def require_training(self) -> None:
        """Flower would return no model, or the untrained one, as if all had gone well."""
        if self._has_trained or not self._has_asked:
            return
        message = f"no round changed the model. In the last one, {self.outcome.skipped}"
        if self.asked[MessageType.TRAIN] < self.fewest_replies:
            message += ". Connect and sample more nodes, or lower f or the quorum"
        elif dropped := self.outcome.dropped:
            node = next(iter(dropped))
            message += f". It dropped {len(dropped)} of the nodes, such as node {node}: {dropped[node]}"
        raise InputError(message)

    def expect(self, kind: str, asked: int, connected: int = 0) -> None:
        """Note how many nodes the round asks, which sets its quorum and perhaps f."""
        self.choices.note(kind, asked, connected)
        self.asked[kind] = asked
        if kind == MessageType.TRAIN:
            self.quorum = self.choices.needed(kind, asked)
            self._has_asked |= asked > 0

    def received(self, kind: str, replies: Iterable[Message]) -> Screener[Message]:
        """Each node's one reply to its request."""
        return Screener(match_replies(self.requests.get(kind), replies)).read(only_reply)

    def can_report(self, server_round: int, replies: Screener[Any]) -> bool:
        """Whether an evaluation has its quorum. The log says what it lacks."""
        for node, reason in self._named(replies.dropped).items():
            log.warning("round %d: dropped node %s's evaluation: %s", server_round, node, reason)
        usable, asked = len(replies.kept), self.asked[MessageType.EVALUATE]
        needed = self.choices.needed(MessageType.EVALUATE, asked)
        if asked and usable < needed:
            log.warning("round %d has no score: %d usable replies miss the quorum of %d", server_round, usable, needed)
        return not asked or usable >= needed

    def begin_round(self, arrays: Mapping[str, Array]) -> None:
        """Note the arrays that go out."""
        self.check_noise(noisy_caller())
        self._sent, self._model = dict(arrays), {}
        for key, array in arrays.items():
            # What is not numbers cannot be trained, but an app may send it along.
            with suppress(ValueError):
                self._model[key] = values_of(array)

    def check_noise(self, wrapper: Any) -> None:
        """Refuse to work inside a privacy wrapper whose noise would be too little."""
        if wrapper and not self.rule.linear:
            raise too_little_noise(wrapper, self.rule.name)
        if wrapper and self.server_momentum:
            raise too_little_noise(wrapper, "a server optimiser's step")

    def fit_to_form(self, replies: Screener[Reply]) -> Form:
        """The round's form. The replies that lack it are dropped."""
        form = Form.agreed(replies.kept.values(), self._model)
        replies.read(form.check)
        return form

    def propose_arrays(
        self, server_round: int, replies: Screener[Reply], fractions: bool = False
    ) -> tuple[dict[str, Array] | None, Outcome]:
        """The new arrays, or None if the round changes nothing. Nothing is remembered until `end_round`."""
        self.check_noise(wrapper := noisy_caller())
        replies = Screener(dict(sorted(replies.kept.items())), replies.dropped)
        form, usable = self.fit_to_form(replies), replies.kept.values()
        # Before anything believes the form, which attackers may have set if the replies are few.
        if shortage := self.shortage(len(usable), replies.dropped):
            return None, Outcome(skipped=shortage, dropped=replies.dropped)
        if not any(map(math.prod, form.shapes.values())):
            return None, Outcome(skipped="the replies hold no values", dropped=replies.dropped)
        self._check_form(form)
        averages_all = self.is_fedavg or wrapper is not None
        flat, twins = FlatModel(form, usable, None if averages_all else self._buffers(form, usable)), {}
        if (outcome := self._propose_linear(replies, flat, wrapper)) is None:
            outcome, twins = self._propose_from_matrix(server_round, replies, flat, wrapper)
        if outcome.change is None:
            return None, outcome
        if (arrays := flat.moved(outcome.change, twins, fractions or averages_all)) is None:
            outcome.refuse("the step would overflow the model's own types")
        return arrays, outcome

    def _propose_from_matrix(
        self, server_round: int, replies: Screener[Reply], flat: FlatModel, wrapper: Any
    ) -> tuple[Outcome, dict[str, str]]:
        """The step, and the arrays that are tied."""
        updates = screen(replies, {server_round: flat}, dict.fromkeys(replies.kept, server_round)).finite()
        twins, overruled = ({}, {}) if self.rule.linear else respect_structure(updates, flat, self.rule.f or 0)
        given = self.server_update or self.server_loss
        server = AppData(self._sent, flat, twins, self.server_update, self.server_loss) if given else None
        context = RoundContext(round=server_round, layers=flat.layout.layers, server=server)
        outcome = self.propose(updates, flat.vector(), flat.layout.trained, self._rate(wrapper, updates), context)
        outcome.overruled = overruled
        return outcome, twins

    def _propose_linear(self, replies: Screener[Reply], flat: FlatModel, wrapper: Any) -> Outcome | None:
        """The step of a linear rule, which needs no matrix: its step on the identity is each reply's coefficient.

        None if that does not apply, or if some reply is not finite and must be found.
        """
        count = len(kept := replies.kept)
        needs_rows = not self.rule.linear or self.server_momentum or self.evidence
        if needs_rows or not count <= flat.layout.trained == flat.layout.size:
            return None
        identity = Updates(list(kept), torch.eye(count, dtype=torch.float64), claims(replies), dropped=replies.dropped)
        outcome = self.propose(identity, torch.zeros(count), count, self._rate(wrapper, identity))
        if outcome.change is None:
            return None
        outcome.change = flat.combination(kept.values(), outcome.change)
        values = outcome.change.numpy()
        return outcome if max(-values.min(), values.max()) < LIMIT / count**2 else None

    def end_round(self, server_round: int, outcome: Outcome) -> None:
        outcome.trust, outcome.dropped = self._named(outcome.trust), self._named(outcome.dropped)
        outcome.reasons = self._named(outcome.reasons)
        outcome.overruled = {key: [self.names.get(n, n) for n in nodes] for key, nodes in outcome.overruled.items()}
        for node, reason in outcome.reasons.items():
            if reason != self.outcome.reasons.get(node):
                log.warning("round %d: node %s is doubted: %s", server_round, node, reason)
        self.accept(outcome)
        if self.evidence:
            self.evidence.names |= self.names
        self._has_trained |= not outcome.skipped
        for node, reason in outcome.dropped.items():
            log.warning("round %d: dropped node %s: %s", server_round, node, reason)
        if outcome.skipped:
            log.warning("round %d changed nothing: %s", server_round, outcome.skipped)
        elif outcome.overruled:
            # Only the app knows whether so few nodes are honest, and attackers must not be able to end a run.
            key, nodes = next(iter(outcome.overruled.items()))
            others = f", and {len(outcome.overruled) - 1} more for the same reason" * (len(outcome.overruled) > 1)
            log.warning(
                f"round {server_round}: array {key!r} stays as it was{others}: only nodes {nodes} changed it, and f = "
                f"{self.rule.f} may be attackers. If they are honest, give f={len(nodes) - 1} and a rule that averages"
            )

    def _named(self, by_node: Mapping[int, T]) -> dict[Any, T]:
        return {self.names.get(node, node): value for node, value in sorted(by_node.items())}

    def describe(self) -> str:
        weighting = f"by sample count, capped at {self.weight_cap:g} x the median" if self.weighted else "equally"
        return f"{self.describe_rule()} on {self.choices.quorum or 'a majority of the'} replies, weighted {weighting}"

    def describe_rule(self) -> str:
        """Without the seed, which is secret, or an f that is still to be chosen."""
        hidden = "seed|f" if self.choices.chooses_f else "seed"
        return re.sub(rf"\b({hidden})=\w+,? ?", "", repr(self.rule)).replace(", )", ")")

    def state(self) -> dict[str, Tensor]:
        """The rule's memory and what was chosen for it. It holds the secret seed, so keep it from the nodes."""
        state = super().state() | prefixed("choices.", self.choices.state()) | {"version": torch.tensor(STATE_VERSION)}
        if self._statistics is not None:
            state["statistics"] = text_tensor(json.dumps(self._statistics))
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `state`."""
        version = int(state.get("version", 1))
        if version > STATE_VERSION:
            raise InputError("a newer Hedgerow saved this state")
        self.rule = self.choices.rule = as_stored(self.rule, entries_under("rule.", state))
        self.choices.restore(entries_under("choices.", state))
        # Under version 1 none were looked for, so the rule's memory includes them.
        self._statistics = [] if version == 1 else None
        if "statistics" in state:
            self._statistics = json.loads(text_in(state["statistics"]))
        super().restore(state)

    def _buffers(self, form: Form, replies: Collection[Reply]) -> Collection[str]:
        """The app's own list; or those found in the first round, since a rule's memory has no room for a change."""
        if self._statistics is None:
            found = [] if self.buffers else running_statistics(FlatModel(form, replies, None).arrays, form.types)
            if found:
                log.info("arrays %s are running statistics, and take the median", ", ".join(found))
            # A server optimiser turns whole numbers into fractions, and nodes may answer in kind.
            self._statistics = [*found, *(key for key, dtype in form.types.items() if dtype.kind in "iub")]
        return [*self.buffers, *self._statistics]

    def _check_form(self, form: Form) -> None:
        for key in set(self.buffers) - form.shapes.keys() - self._sent.keys():
            raise unknown("buffer", key, form.shapes)
        if self._shapes not in (None, form.shapes):
            if any(own.numel() for key, own in super().state().items() if not key.startswith("evidence.")):
                raise InputError(
                    f"{self.rule.name} remembers earlier updates, so the nodes must return the same arrays in every "
                    "round"
                )
            self._statistics = None
        self._shapes = form.shapes

    def _rate(self, wrapper: Any, updates: Updates) -> float:
        """A privacy wrapper's noise hides one share in so many, so a dropped reply must count as no change."""
        if wrapper is None:
            return 1.0
        if self.weighted and len({updates.samples[node] for node in updates.ids if node in updates.samples}) > 1:
            raise too_little_noise(wrapper, "a mean with unequal weights")
        counted = [node for node in updates.ids if node in updates.samples or not self.weighted]
        return min(len(counted) / wrapper.num_sampled_clients, 1.0)

"""One round of a Flower app: from the nodes' arrays, through screening and the rule, to the new arrays."""

import json
import logging
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from flwr.app import Array, MessageType
from torch import Tensor

from hedgerow.aggregation.step import Outcome, Stepper
from hedgerow.aggregation.updates import Updates
from hedgerow.common.errors import InputError, unknown
from hedgerow.common.layout import Layout
from hedgerow.numerics.columns import LIMIT
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.state import entries_under, prefixed

from .arrays import values_of
from .choices import Choices, RuleSource, text_in, text_tensor
from .flat import FlatModel
from .replies import Form, Reply
from .running_statistics import running_statistics
from .server_data import AppData, ServerLoss, ServerUpdate
from .structure import rarely_trained, respect_structure
from .wrappers import noisy_caller, too_little_noise

log = logging.getLogger("flwr")

STATE_VERSION = 2


class Defence(Stepper):
    """What `protect` and `RobustStrategy` share. Their arguments of these names are described there."""

    def __init__(
        self,
        rule: RuleSource,
        *,
        f: int | None,
        seed: int | None,
        weighted: bool,
        weight_cap: float,
        quorum: int | None,
        buffers: Collection[str],
        server_update: ServerUpdate | None,
        server_loss: ServerLoss | None,
        server_momentum: float = 0.0,
    ) -> None:
        if not 0 <= server_momentum < 1 <= weight_cap:
            raise InputError("server_momentum must lie in [0, 1), and weight_cap be at least 1")
        self.choices = Choices(rule, f, quorum, seed)
        super().__init__(self.choices.rule, weighted, weight_cap, quorum or 1, server_momentum)
        self.buffers, self.server_update, self.server_loss = buffers, server_update, server_loss
        self._sent: dict[str, Array] = {}
        self._model: dict[str, np.ndarray] = {}
        self._shapes: Mapping[str, tuple[int, ...]] | None = None
        self._is_new = True
        self._statistics: list[str] | None = None
        self.asked = {MessageType.TRAIN: 0, MessageType.EVALUATE: 0}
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

    def can_report(self, server_round: int, usable: int, dropped: Mapping[Any, str]) -> bool:
        """Whether an evaluation has its quorum. The log says what it lacks."""
        for node, reason in dropped.items():
            log.warning("round %d: dropped node %s's evaluation: %s", server_round, node, reason)
        asked = self.asked[MessageType.EVALUATE]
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

    def fitting(self, replies: Mapping[int, Reply]) -> tuple[Form, dict[int, str]]:
        """The round's form, and why each reply that lacks it is dropped."""
        form = Form.agreed(replies.values(), self._model)
        return form, form.misfits(replies, self._model)

    def propose_arrays(
        self, server_round: int, replies: Mapping[int, Reply], dropped: Mapping[int, str], fractions: bool = False
    ) -> tuple[dict[str, Array] | None, Outcome]:
        """The new arrays, or None if the round changes nothing. Nothing is remembered until `end_round`."""
        self.check_noise(wrapper := noisy_caller())
        form, misfits = self.fitting(replies)
        replies, dropped = {node: r for node, r in replies.items() if node not in misfits}, {**dropped, **misfits}
        try:
            # Before anything believes the form, which attackers may have set if the replies are few.
            self._check_count(len(replies))
        except InputError as shortage:
            return None, Outcome(skipped=str(shortage), dropped=dict(sorted(dropped.items())))
        if not any(map(math.prod, form.shapes.values())):
            return None, Outcome(skipped="the replies hold no values", dropped=dict(sorted(dropped.items())))
        self._check_form(form)
        averages_all = self.is_fedavg or wrapper is not None
        buffers = None if averages_all else self._buffers(form, replies.values())
        flat = FlatModel(self._model, form, replies.values(), buffers)
        counts: dict[int, Any] = {node: reply.weight for node, reply in replies.items() if reply.weight is not None}
        updates, twins = Updates(list(replies), torch.empty(0), counts, dropped=dropped), {}
        if (outcome := self._propose_linear(updates, flat, replies, wrapper)) is None:
            updates = replace(updates, matrix=flat.updates(replies.values())).finite()
            if not self.rule.linear and updates.ids:
                self._check_minorities(updates.matrix, flat.layout)
                twins = respect_structure(updates.matrix, flat.layout, flat.origin, self.rule.f or 0)
            given = self.server_update or self.server_loss
            server = AppData(self._sent, flat, twins, self.server_update, self.server_loss) if given else None
            context = RoundContext(round=server_round, layers=flat.layout.layers, server=server)
            outcome = self.propose(updates, flat.vector(), flat.layout.trained, self._rate(wrapper, updates), context)
        if outcome.change is None:
            return None, outcome
        if (arrays := flat.moved(outcome.change, twins, fractions or averages_all)) is None:
            outcome.refuse("the step would overflow the model's own types")
        return arrays, outcome

    def _propose_linear(
        self, updates: Updates, flat: FlatModel, replies: Mapping[int, Reply], wrapper: Any
    ) -> Outcome | None:
        """The step of a linear rule, which needs no matrix: its step on the identity is each reply's coefficient.

        None if that does not apply, or if some reply is not finite and must be found.
        """
        count = len(replies)
        if not self.rule.linear or self.server_momentum or not count <= flat.layout.trained == flat.layout.size:
            return None
        identity = replace(updates, matrix=torch.eye(count, dtype=torch.float64))
        outcome = self.propose(identity, torch.zeros(count), count, self._rate(wrapper, updates))
        if outcome.change is None:
            return None
        outcome.change = flat.combination(replies.values(), outcome.change)
        values = outcome.change.numpy()
        return outcome if max(-values.min(), values.max()) < LIMIT / count**2 else None

    def end_round(self, server_round: int, outcome: Outcome) -> None:
        self.accept(outcome)
        if not outcome.skipped:
            self._has_trained, self._is_new = True, False
        for node, reason in outcome.dropped.items():
            log.warning("round %d: dropped node %s: %s", server_round, node, reason)
        if outcome.skipped:
            log.warning("round %d changed nothing: %s", server_round, outcome.skipped)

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
        self.choices.restore(entries_under("choices.", state))
        # Under version 1 none were looked for, so the rule's memory includes them.
        self._statistics = [] if version == 1 else None
        if "statistics" in state:
            self._statistics = json.loads(text_in(state["statistics"]))
        super().restore(state)
        self._is_new = False

    def _buffers(self, form: Form, replies: Collection[Reply]) -> Collection[str]:
        """The app's own list; or those found in the first round, since a rule's memory has no room for a change."""
        if self.buffers:
            return self.buffers
        if self._statistics is None:
            self._statistics = running_statistics(FlatModel(self._model, form, replies, None).origin, form.types)
            if self._statistics:
                log.info("arrays %s are running statistics, and take the median", ", ".join(self._statistics))
        return self._statistics

    def _check_minorities(self, matrix: Tensor, layout: Layout) -> None:
        """Only the app knows whether the few who change an array are honest. It is asked while nothing can be lost."""
        f, must_ask = self.rule.f or 0, self.choices.chooses_f and self._is_new and len(matrix) >= self.fewest_replies
        if must_ask and (key := rarely_trained(matrix, layout, f)) is not None:
            raise InputError(
                f"at most {f} of the nodes changed array {key!r}, and that many may be attackers, so it would never "
                f"move. Give f: below their number if they are honest, or f={f} if the array is frozen"
            )

    def _check_form(self, form: Form) -> None:
        for key in set(self.buffers) - form.shapes.keys() - self._sent.keys():
            raise unknown("buffer", key, form.shapes)
        if self._shapes not in (None, form.shapes):
            if any(map(torch.numel, super().state().values())):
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

"""What a Flower app may leave unsaid: the rule's f, the quorum and the seed."""

import logging
import secrets
from collections.abc import Callable, Mapping
from functools import partial

import torch
from flwr.app import MessageType
from torch import Tensor

from hedgerow.aggregation.tolerance import assumed_attackers, defends, describe_choice, majority
from hedgerow.common.errors import InputError
from hedgerow.strategies.chain import build_rule, change_f, make_rule
from hedgerow.strategies.hooks import watches_on
from hedgerow.strategies.rule import Rule

log = logging.getLogger("flwr")

RuleSource = str | Rule | Callable[[int, int], Rule]
"""A spec, a rule, or what makes one from f and a seed."""


class Choices:
    """The rule, with a secret seed and an f that follows the number of nodes, unless the app gave its own."""

    def __init__(self, rule: RuleSource, f: int | None, quorum: int | None, seed: int | None) -> None:
        self.quorum = quorum
        # f never falls, or attackers who outstay the honest nodes would lower the defence.
        self._most_asked = {MessageType.TRAIN: 0, MessageType.EVALUATE: 0}
        if isinstance(rule, Rule):
            if f not in (None, rule.f):
                raise InputError(f"{rule.name} is already made, so give its f to make_rule")
            self.rule, self.chooses_f, has_seed = rule, rule.f is None, any(part.key for part in rule.parts)
        elif isinstance(rule, str) or callable(rule):
            make, probe = (partial(make_rule, rule), partial(build_rule, rule)) if isinstance(rule, str) else [rule] * 2
            # An f or a seed in a spec wins over the argument, so it is the same in both of these.
            self.rule, other = make(f or 0, seed or 0), probe(1, 1)
            self.chooses_f = f is None and self.rule.f != other.f
            pairs = zip(self.rule.parts, other.parts, strict=True)
            has_seed = any(own.key == its.key for own, its in pairs if "seed" in own.parameters())
        else:
            raise InputError(f"a rule is a spec such as 'median', or what make_rule returns, not {type(rule).__name__}")
        self._is_secret = seed is None and not has_seed
        self._seed = secrets.randbits(128) if self._is_secret else seed
        if self._seed is not None:
            self.rule.reseed(self._seed)
        self._watches, self._forgets = watches_on(self.rule), False

    def note(self, kind: str, asked: int, connected: int = 0) -> None:
        """Follow the number of nodes that a round asks.

        Flower often samples two nodes in its first round, and then finds more connected. So a sample too small for
        any f counts as large enough if the federation is, and its round changes nothing.
        """
        nodes = max(asked, min(connected, max(self.rule.fewest_clients(1), 3)))
        most = self._most_asked[kind]
        if not asked or nodes <= most:
            return
        self._most_asked[kind] = nodes
        if kind == MessageType.TRAIN and self.chooses_f and (self._choose_f() or not most):
            level = logging.INFO if defends(self.rule) else logging.WARNING
            log.log(level, "%s", describe_choice(self.rule, nodes, self.needed(kind, nodes)))

    def needed(self, kind: str, asked: int) -> int:
        """A round's quorum. Medians decide the replies' form, statistics and metrics, so most must be honest."""
        f, quorum = self.rule.f or 0, self.quorum or majority(asked)
        if kind == MessageType.EVALUATE:
            f = assumed_attackers(self.rule, self._most_asked[kind]) if self.chooses_f else f
            quorum = min(quorum, majority(asked))
        elif self.rule.counts_broken:
            # The rule itself asks for 2f + 1, less those whose updates were not finite.
            return quorum
        return max(quorum, 2 * f + 1) if self.rule.robust else quorum

    def state(self) -> dict[str, Tensor]:
        state = {"asked": torch.tensor(list(self._most_asked.values())), "forgets": torch.tensor(self._has_memory())}
        return state if self._seed is None else state | {"seed": text_tensor(str(self._seed))}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """A state of version 1 has none of these entries. Its rule had the seed 0, unless the app gave another."""
        if state.get("forgets"):
            raise InputError(
                f"{self.rule.name} kept a memory in its attributes, which this state lacks; give the rule state() and "
                "restore(), or start it afresh"
            )
        if "seed" in state or self._is_secret:
            self._seed = int(text_in(state["seed"])) if "seed" in state else 0
            self.rule.reseed(self._seed)
        if "asked" in state:
            self._most_asked = dict(zip(self._most_asked, state["asked"].tolist(), strict=True))
        self._watches = watches_on(self.rule)
        if self.chooses_f:
            self._choose_f()

    def _has_memory(self) -> bool:
        """Whether a plugin has changed attributes that its state does not hold."""
        return self._forgets or any(watch.changed for watch in self._watches)

    def _choose_f(self) -> bool:
        """Returns whether f changed."""
        f = assumed_attackers(self.rule, self._most_asked[MessageType.TRAIN])
        if f == self.rule.f:
            return False
        self._forgets = self._has_memory()
        change_f(self.rule, f)
        self._watches = watches_on(self.rule)
        return True


def text_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def text_in(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode()

"""Pre-aggregators, chains of them before a rule, and the specs that name both."""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor
from typing_extensions import Self

from hedgerow.common.errors import InputError
from hedgerow.common.randomness import WORD, Purpose, globals_seeded, stream
from hedgerow.common.spec import parse_spec
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.hooks import may_write, undone
from hedgerow.strategies.mean import Mean
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step, step_of
from hedgerow.strategies.state import State, entries_under

log = logging.getLogger(__name__)

MAX_LINKS = 16


class Prepared(NamedTuple):
    rows: Tensor
    shares: np.ndarray | None = None
    """shares[i, j] is update j's share in row i. None where row i comes from update i alone."""


class PreAggregator(Rule):
    """Turns updates into other rows for the next rule. With no next rule, they are averaged.

    Write `prepare` if the matrix is all that it needs, and `prepare_step` if it has a memory or reads the context.
    """

    robust = False
    leads: ClassVar[bool] = False
    """Whether it must come first, because it decides how each client is perceived."""
    mixes_clients: ClassVar[bool] = False
    """Whether its rows no longer stand for one client each."""
    clips: ClassVar[bool] = False
    """Whether it limits the length of every row."""

    def prepare(self, updates: Tensor) -> Prepared:
        """It must not write to `updates`."""
        if self.leads or type(self).prepare_step is PreAggregator.prepare_step:
            return Prepared(updates)
        return self._prepare_and_keep(updates, range(len(updates)))

    def prepare_step(self, updates: Tensor, context: RoundContext, state: State) -> tuple[Prepared, State]:
        """The rows and the new state. Like `take_step`, it writes to nothing."""
        link = self.in_round(context, state)
        return link.prepare(updates), link.current_state

    @property
    def averages_directly(self) -> bool:
        """Whether `take_step` finds the mean of its rows without making them."""
        return False

    def rows_for(self, wanted: int) -> int:
        """The fewest updates that give this many rows."""
        return wanted

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        prepared, state = self.prepare_step(updates, context, state)
        return Step(*_averaged(prepared), state)

    def reduce(self, updates: Tensor) -> Aggregate:
        return _averaged(self.prepare(updates))

    def reduce_named(self, updates: Tensor, ids: Sequence[int]) -> Aggregate:
        return self.reduce(updates)

    def trial(self, updates: Tensor, ids: Sequence[int]) -> Tensor:
        return _disposable(self).reduce_named(updates, ids).update


def _averaged(prepared: Prepared) -> Aggregate:
    update, trust = Mean().reduce(prepared.rows)
    return Aggregate(update, trust if prepared.shares is None else trust @ prepared.shares)


def _disposable(link: PreAggregator) -> PreAggregator:
    return (
        copy.deepcopy(link, {id(link._round_context): link._round_context})
        if may_write(type(link))
        else copy.copy(link)
    )


class Chain(Rule):
    takes_weights = True

    steps: list[Any]
    last: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        for step in self.steps:
            if not isinstance(step, PreAggregator):
                known = ", ".join(sorted(name for name, rule in RULES.items() if issubclass(rule, PreAggregator)))
                raise InputError(f"{step.name} gives one update, so it must end a chain; {known} can come before it")
        for step in self.parts[1:]:
            if getattr(step, "leads", False):
                raise InputError(f"{step.name} works on the clients' own updates, so it must start a chain")
        for place, step in enumerate(self.steps):
            if step.mixes_clients and (later := [part for part in self.parts[place + 1 :] if part.follows_clients]):
                raise InputError(
                    f"{later[0].name} follows each client from round to round, and {step.name} hides who is who"
                )
        # Each is a constant of the class for a plain rule.
        vars(self).update(
            name="+".join(part.name for part in self.parts),
            compares_pairs=any(part.compares_pairs for part in self.parts),
            rows_per_client=sum(part.rows_per_client for part in self.parts),
            geometric=all(part.geometric for part in self.parts),
            needs_f=any(part.needs_f for part in self.parts),
            robust=self.last.robust or (self.last.robust_once_clipped and any(step.clips for step in self.steps)),
            linkage=getattr(self.last, "linkage", None),
        )

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))

    @property
    def parts(self) -> Sequence[Rule]:
        return (*self.steps, self.last)

    def fewest_clients(self, f: int) -> int:
        # A part that set its own f keeps it.
        fewest = self.last.fewest_clients(f if self.last.f == self.f else self.last.f)
        for step in reversed(self.steps):
            fewest = max(step.rows_for(fewest), step.fewest_clients(f if step.f == self.f else step.f))
        return fewest

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        mixings, states = [], []
        # A link that averages directly does the work of a Mean after it.
        fused = type(self.last) is Mean and self.steps[-1].averages_directly
        *links, last = self.steps if fused else [*self.steps, self.last]
        for link, own in zip(links, state["links"], strict=False):
            if may_write(type(link)):
                (updates, shares), own = undone(link, link.prepare, updates, context, first=not states)
            else:
                rows = updates if link.takes_weights else context.weigh(updates)
                (updates, shares), own = link.prepare_step(rows, context, own)
            states.append(own)
            mixings += [] if shares is None else [shares]
            context = replace(context, ids=context.ids[: len(updates)], weights=None)
        update, trust, own = step_of(last, updates, context, state["links"][len(links)], first=False)
        for shares in reversed(mixings):
            trust = trust @ shares
        return Step(update, trust, {"links": (*states, own, *state["links"][len(links) + 1 :])})

    @property
    def current_state(self) -> State:
        return {"links": tuple(part.current_state for part in self.parts)}

    def adopt_state(self, state: State) -> None:
        for part, own in zip(self.parts, state["links"], strict=True):
            part.adopt_state(own)

    def in_round(self, context: RoundContext, state: State | None = None) -> Self:
        chain, states = super().in_round(context), (state or self.current_state)["links"]
        *chain.steps, chain.last = (part.in_round(context, own) for part, own in zip(self.parts, states, strict=True))
        return chain

    def receive(self, updates: Tensor, ids: Sequence[int]) -> Tensor:
        return self.steps[0].receive(updates, ids)

    def reduce_named(self, updates: Tensor, ids: Sequence[int]) -> Aggregate:
        # Whoever calls this hook has called `receive`, which a whole step would repeat.
        (rows, shares), rest = self.steps[0].prepare(updates), self.steps[1:]
        tail = Chain(steps=rest, last=self.last, f=self.f) if rest else self.last
        update, trust = tail.reduce_named(rows, ids[: len(rows)])
        return Aggregate(update, trust if shares is None else trust @ shares)

    def trial(self, updates: Tensor, ids: Sequence[int]) -> Tensor:
        for step in self.steps:
            updates = _disposable(step).prepare(updates).rows
        return self.last.trial(updates, ids[: len(updates)])

    def perceive(self, updates: Tensor, ids: Sequence[int]) -> Tensor:
        return self.steps[0].perceive(updates, ids)

    def disguise(self, wanted: Tensor, client: int) -> None:
        self.steps[0].disguise(wanted, client)

    def clipping_radius_for(self, lengths: np.ndarray) -> float | None:
        least = None
        for part in self.parts:
            if (radius := part.clipping_radius_for(lengths)) is not None:
                least, lengths = radius if least is None else min(least, radius), lengths.clip(max=radius)
        return least

    @property
    def trusted_samples(self) -> int:
        return max(part.trusted_samples for part in self.parts)

    @property
    def needs_every_class(self) -> bool:
        return any(part.needs_every_class for part in self.parts)

    def state(self) -> dict[str, Tensor]:
        return {f"{place}.{key}": value for place, part in enumerate(self.parts) for key, value in part.state().items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for place, part in enumerate(self.parts):
            part.restore(entries_under(f"{place}.", state))


def make_rule(spec: str, f: int | None = None, seed: int = 0) -> Rule:
    """The rule that `spec` names, such as `median`, `krum:f=3` or `arc+nnm+geomed`.

    An `f` in the spec wins over the argument, and serves the other links of its chain. `seed` keys the rule's draws,
    a plugin's too, and may be a secret of any length.
    A chain that ends without a robust rule, such as `nnm` alone, is made with a warning in the log.

    Examples:
        Call the rule on a NumPy array or a tensor that has a row for each client.

        >>> make_rule("trimmed-mean", f=1)(np.array([[1.0, 0.0], [2.0, 4.0], [100.0, 3.0]]))
        array([2., 3.])
    """
    rule = build_rule(spec, f, seed)
    if isinstance(rule, Chain | PreAggregator) and not rule.robust:
        links = [part.name for part in rule.parts if isinstance(part, PreAggregator)]
        log.warning(
            "%s ends without a robust rule, so attackers can still steer it. End it with one, as in %s+median.",
            *(rule.name, "+".join(links)),
        )
    return rule


def build_rule(spec: str, f: int | None = None, seed: int = 0) -> Rule:
    """`make_rule` with no warning, for code that only inspects a spec."""
    # The plus of 1e+3 is part of a number.
    links = re.split(r"\+(?!\d)", spec)
    if len(links) > MAX_LINKS:
        raise InputError(f"a chain may have at most {MAX_LINKS} links, and this one has {len(links):,}")
    if len(links) > 1 and not all(map(str.strip, links)):
        raise InputError(f"{spec!r} has a + with no name beside it")
    stated = [parameters["f"] for _, parameters in map(parse_spec, links) if "f" in parameters]
    if seed < 0:
        raise InputError(f"seed={seed} is not valid: it must not be negative")
    with globals_seeded(stream(seed, Purpose.PLUGIN_RULE)):
        *steps, last = (RULES.build(link, f=stated[-1] if stated else f, seed=seed % WORD) for link in links)
    rule = Chain(steps=steps, last=last, f=last.f) if steps else last
    for part in (rule, *rule.parts):
        vars(part)["_key"] = seed
    return rule

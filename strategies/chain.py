"""Pre-aggregators, chains of them before a rule, and the specs that name both."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor
from typing_extensions import Self

from hedgerow.common.attributes import fingerprint
from hedgerow.common.errors import InputError
from hedgerow.common.randomness import WORD, Purpose, globals_seeded, stream
from hedgerow.common.spec import links_of, parse_spec
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.hooks import adapt, adapter, idle_hooks, unadapted, undoing
from hedgerow.strategies.mean import Mean
from hedgerow.strategies.rule import RULES, Rule, Step, inputs_for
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

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        adapt(cls, "prepare_step", ("prepare",), _adapted_step)

    @classmethod
    def _idle_hooks(cls) -> dict[str, str]:
        hooks = super()._idle_hooks().keys() - {"prepare", "prepare_step"} | {"reduce", "reduce_named", "take_step"}
        idle = dict.fromkeys(hooks, "a chain calls only a pre-aggregator's prepare or prepare_step")
        return idle | idle_hooks(cls, PreAggregator, "prepare_step", "prepare")

    def prepare_step(self, updates: Tensor, context: RoundContext, state: State) -> tuple[Prepared, State]:
        """The rows and the new state. Like `take_step`, it writes to nothing."""
        return self.prepare(updates), state

    def prepare(self, updates: Tensor) -> Prepared:
        """It must not write to `updates`."""
        if (prepare_step := unadapted(type(self), "prepare_step")) is PreAggregator.prepare_step:
            return Prepared(updates)
        context = self._round_context.of_rows(len(updates), self._round_context.ids)
        prepared, state = prepare_step(self, updates, context, dict(self._rule_state))
        self.adopt_state(state)
        return prepared

    def take_step(self, updates: Tensor, context: RoundContext, state: State) -> Step:
        (rows, shares), state = self.prepare_step(updates, context, state)
        update, trust = Mean().reduce(rows)
        return Step(update, trust if shares is None else trust @ shares, state)

    @property
    def _averages_directly(self) -> bool:
        """Whether `take_step` finds the mean of its rows without making them."""
        return False

    def rows_for(self, wanted: int) -> int:
        """The fewest updates that give this many rows."""
        return wanted


@adapter
def _adapted_step(link: PreAggregator, updates: Tensor, context: RoundContext, state: State) -> tuple[Prepared, State]:
    with undoing(link, context) as left:
        return link.prepare(updates), left


class Chain(Rule):
    """Pre-aggregators and then a rule. Each link holds its own state, and a step gives all of them as `links`."""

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
            trusted_samples=max(part.trusted_samples for part in self.parts),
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
        mixings = []
        states: list[State] = list(state.get("links") or (dict(part._rule_state) for part in self.parts))
        # A link that averages directly does the work of a Mean after it.
        fused = type(self.last) is Mean and self.steps[-1]._averages_directly
        *links, last = self.steps if fused else [*self.steps, self.last]
        for place, link in enumerate(links):
            (updates, shares), states[place] = link.prepare_step(*inputs_for(link, updates, context, states[place]))
            mixings += [] if shares is None else [shares]
            context = context.of_rows(len(updates), context.ids[: len(updates)], weights=None, samples={})
        step = last.take_step(*inputs_for(last, updates, context, states[len(links)]))
        update, trust, states[len(links)] = step
        for shares in reversed(mixings):
            trust = trust @ shares
        named = not any(link.mixes_clients for link in self.steps)
        return Step(update, trust, {"links": states}, getattr(step, "reasons", None) if named else None)

    def adopt_state(self, state: State) -> None:
        for part, own in zip(self.parts, state["links"], strict=True):
            part.adopt_state(own)

    def in_round(self, context: RoundContext) -> Self:
        chain = super().in_round(context)
        *chain.steps, chain.last = (part.in_round(context) for part in self.parts)
        return chain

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
    links = links_of(spec)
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


def change_f(rule: Rule, f: int) -> None:
    """Give a rule another f. What it derived from f when it was made follows, and what it has learnt since stays."""
    for part in rule.parts:
        old, new = vars(part._remade()), vars(part._remade(f=f))
        for name, value in new.items():
            was = fingerprint(old.get(name))
            if fingerprint(value) != was == fingerprint(vars(part).get(name)):
                vars(part)[name] = value
    rule.f = f

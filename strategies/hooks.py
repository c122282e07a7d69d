"""Rules written against hooks that may write to the rule itself: `reduce`, `reduce_named`, `receive` and `prepare`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from torch import Tensor

from hedgerow.common.attributes import Watch, copied_attributes, plugin_classes, plugin_defines, replace_attributes
from hedgerow.strategies.context import RoundContext

T = TypeVar("T")


class Attributes(dict[str, Any]):
    """The state of such a rule: all of its attributes."""


class WritingHooks:
    """The hooks' defaults. On a rule that has a pure step, they take that step and keep its state."""

    def reduce_named(self: Any, updates: Tensor, ids: Sequence[int]) -> Any:
        return self.reduce(updates) if _defines(type(self), "reduce") else self._step_and_keep(updates, ids)

    def receive(self: Any, updates: Tensor, ids: Sequence[int]) -> Tensor:
        return self._prepare_and_keep(updates, ids).rows if self._receives else updates

    @property
    def _receives(self: Any) -> bool:
        return getattr(self, "leads", False) and _defines(type(self), "prepare_step")

    def _step_and_keep(self: Any, updates: Tensor, ids: Sequence[int]) -> Any:
        if not _defines(type(self), "take_step"):
            raise NotImplementedError(f"{self.name} must define reduce or take_step")
        step = self.take_step(updates, replace(self._round_context, ids=ids, weights=None), self.current_state)
        self.adopt_state(step.state)
        return step.aggregate

    def _prepare_and_keep(self: Any, updates: Tensor, ids: Sequence[int]) -> Any:
        prepared, state = self.prepare_step(
            updates, replace(self._round_context, ids=ids, weights=None), self.current_state
        )
        self.adopt_state(state)
        return prepared


@cache
def _defines(rule: type, hook: str) -> bool:
    """Whether the hook is more than the default that every rule, or every pre-aggregator, starts with."""
    function = getattr(rule, hook, None)
    return function is not None and function.__module__ not in (f"{__package__}.rule", f"{__package__}.chain")


@cache
def may_write(rule: type) -> bool:
    """Whether this is a plugin with no pure step of its own."""
    return bool(plugin_classes(rule)) and not plugin_defines(rule, "take_step", "prepare_step")


def watches_on(rule: Any) -> list[Watch]:
    """One for each plugin in the rule that has no `state` of its own, and so would lose what its attributes hold."""
    plugins = (part for part in rule.parts if plugin_classes(type(part)))
    return [Watch(part, part.name) for part in plugins if not plugin_defines(type(part), "state")]


@contextmanager
def undoing(rule: Any, context: RoundContext) -> Iterator[Attributes]:
    """Put the rule back as it was after the block. What this yields then holds the attributes that the block left."""
    before, outside, left = copied_attributes(rule, "_round_context"), rule._round_context, Attributes()
    try:
        rule._round_context = context
        yield left
        left.update(vars(rule), _round_context=outside)
    finally:
        replace_attributes(rule, before)


def undone(
    rule: Any, hook: Callable[[Tensor], T], updates: Tensor, context: RoundContext, *, first: bool
) -> tuple[T, Attributes]:
    """A hook's result, and the state that it would leave. Only the first link of a chain receives the updates."""
    with undoing(rule, context) as left:
        return hook(context.weigh(rule.receive(updates, context.ids)) if first else updates), left

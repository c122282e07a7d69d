"""The adapter that gives a pure step to a plugin whose `reduce` or `prepare` may write to its own attributes."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from hedgerow.common.attributes import Watch, copied_attributes, plugin_classes, plugin_defines, replace_attributes
from hedgerow.common.mistakes import names_used
from hedgerow.strategies.context import RoundContext

_ADAPTERS: set[Callable[..., Any]] = set()


class Attributes(dict[str, Any]):
    """The state of such a plugin: all of its attributes."""


def adapter(step: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a step as an adapter. A class that is copied to another process arrives with it already in place."""
    _ADAPTERS.add(step)
    return step


def adapt(rule: Any, step: str, hooks: Collection[str], adapted: Callable[..., Any]) -> None:
    """Make `adapted` the step of a plugin that defines one of these hooks, and no step of its own."""
    if plugin_defines(rule, *hooks) and _is_inherited(rule, step):
        setattr(rule, step, adapted)
        # Its hooks cannot see the weights, so they are applied as they are for the rule that it extends.
        rule.takes_weights = _built_in(rule).takes_weights


def is_adapted(rule: Any) -> bool:
    return any(getattr(type(rule), step, None) in _ADAPTERS for step in ("take_step", "prepare_step"))


def unadapted(rule: type, step: str) -> Any:
    """The step that the adapter stands in front of."""
    return next(found for base in rule.__mro__ if (found := vars(base).get(step)) and found not in _ADAPTERS)


def _is_inherited(rule: type, step: str) -> bool:
    return all(vars(base).get(step) in (None, *_ADAPTERS) for base in plugin_classes(rule))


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


def idle_hooks(rule: type, root: type, *hooks: str) -> dict[str, str]:
    """Each hook hides those after it, unless they call it, or it leaves the work to the default in `root`."""
    for place, hook in enumerate(hooks):
        is_default = getattr(_built_in(rule), hook, None) is getattr(root, hook)
        if not _is_inherited(rule, hook) and hook not in names_used(rule, own_name=is_default):
            return dict.fromkeys(hooks[place + 1 :], f"{hook} is called in its place; keep one of the two")
    return {}


def _built_in(rule: type) -> Any:
    return next(base for base in rule.__mro__ if base not in plugin_classes(rule))


def watches_on(rule: Any) -> list[Watch]:
    """One for each plugin in the rule that has no `state` of its own, and so would lose what its attributes hold."""
    plugins = (part for part in rule.parts if plugin_classes(type(part)))
    return [Watch(part, part.name) for part in plugins if not plugin_defines(type(part), "state")]

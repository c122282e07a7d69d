"""Mistakes in a plugin's class that would otherwise pass in silence."""

import inspect
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING

from .attributes import plugin_classes
from .errors import InputError

if TYPE_CHECKING:
    from torch import Tensor
from .source_files import nested_code

# "reduse" is this much like "reduce", and "stats" is less like "state".
_LIKENESS = 0.82


def refuse_taken_names(plugin: type, parameters: Collection[str], allowed: Collection[str]) -> None:
    """A parameter may not have a name that one of Hedgerow's base classes uses for something else."""
    for name in sorted(_inherited(plugin).intersection(parameters).difference(allowed)):
        raise InputError(
            f"{plugin.__name__} cannot have a parameter called {name}, because Hedgerow uses that name itself; "
            f"rename it, or leave out its annotation if you mean to set Hedgerow's {name}"
        )


def refuse_idle_hooks(plugin: type, parameters: Collection[str], idle: Mapping[str, str]) -> None:
    """Refuse what looks like a hook, but is used by neither Hedgerow nor the plugin. `idle` gives known reasons."""
    defined = {name for name, _ in _written(plugin)}
    inherited = _inherited(plugin)
    hooks = [name for name in inherited.union(idle) - defined if not name.startswith("_")]
    for name in sorted(defined - names_used(plugin) - set(parameters)):
        if name not in inherited and not name.startswith("_"):
            for meant in get_close_matches(name.lower(), hooks, 1, _LIKENESS):
                raise InputError(
                    f"{plugin.__name__}.{name} would never be used; did you mean {meant}? "
                    "If it is your own, start its name with an underscore"
                )
        if name in idle:
            raise InputError(f"{plugin.__name__}.{name} would never be called: {idle[name]}")


def own_methods(plugin: type) -> list[str]:
    """Its public methods that none of Hedgerow's classes has."""
    names = {name for name, member in _written(plugin) if inspect.isfunction(member) and not name.startswith("_")}
    return sorted(names - _inherited(plugin))


def refuse_copy(hook: str, result: object, target: "Tensor") -> None:
    """For a hook that must alter `target` in place: what it returns is not used."""
    if (
        isinstance(result, type(target))
        and result.ndim == target.ndim
        and result._base is None
        and result is not target
    ):
        raise InputError(f"{hook} returned a new tensor, which would be ignored; alter it in place, as with copy_()")


def names_used(plugin: type, own_name: bool = False) -> set[str]:
    """The names that a plugin's methods mention. `own_name` counts a method's own too, as in a call to `super`."""
    used = set()
    for name, member in _written(plugin):
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        if callable(function) and (code := getattr(inspect.unwrap(function), "__code__", None)):
            used |= {each for inner in nested_code(code) for each in inner.co_names if own_name or each != name}
    return used


def _written(plugin: type) -> list[tuple[str, object]]:
    """The members of a plugin's own classes, without any adapter that Hedgerow has put among them."""
    members = (item for base in plugin_classes(plugin) for item in vars(base).items())
    return [(name, each) for name, each in members if not _is_hedgerows(each)]


def _is_hedgerows(member: object) -> bool:
    return inspect.isfunction(member) and str(member.__module__).startswith("hedgerow.")


def _inherited(plugin: type) -> set[str]:
    bases = set(plugin.__mro__).difference(plugin_classes(plugin))
    return {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}

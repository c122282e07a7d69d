"""Guarding against plugins that write to their own attributes."""

import copy
import random
from collections import deque
from collections.abc import Collection, Mapping
from logging import Logger
from typing import Any

import numpy as np

_DEEPEST = 6


def plugin_classes(kind: type) -> list[type]:
    """Those among a class and its bases that are not Hedgerow's own."""
    return [base for base in kind.__mro__[:-1] if not base.__module__.startswith("hedgerow.")]


def plugin_defines(kind: type, *names: str) -> bool:
    return any(vars(base).keys() & names for base in plugin_classes(kind))


class Watch:
    """Notices that a plugin has changed its attributes since this was made."""

    def __init__(self, plugin: Any, name: str, ignoring: Collection[str] = ()) -> None:
        self.plugin, self.name = plugin, name
        self.ignoring = {*ignoring, "_rule_state", "_round_context", "_key", "_calls"}
        self._first = self._now()

    @property
    def changed(self) -> bool:
        return self._now() != self._first

    def _now(self) -> object:
        # A list in the class's body is a memory as much as one on the object.
        shared = (item for base in plugin_classes(type(self.plugin)) for item in vars(base).items())
        kept = {name: value for name, value in shared if not (name.startswith("__") or isinstance(value, Logger))}
        own = {name: value for name, value in vars(self.plugin).items() if name not in self.ignoring}
        return fingerprint([kept, own], -1)


def fingerprint(value: Any, depth: int = 0) -> object:
    """Equal for equal contents, and not changed by later writes to `value`."""
    # Not at the top, because reading a run's settings must not load PyTorch.
    from torch import Generator, Tensor

    from .tensors import digest

    if isinstance(value, Tensor):
        return digest({"": value.to_dense()})
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, np.random.Generator):
        return fingerprint(value.bit_generator.state)
    if isinstance(value, np.random.RandomState | Generator):
        return fingerprint(value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, int | float | str | bytes | np.generic | None):
        return repr(value)
    if depth == _DEEPEST:
        return None
    if isinstance(value, Mapping):
        return {key: fingerprint(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | deque):
        return [fingerprint(item, depth + 1) for item in value]
    return fingerprint(getattr(value, "__dict__", None), depth + 1)


def copied_attributes(plugin: object, *shared: str) -> dict[str, Any]:
    """Copies that later writes cannot reach, except of the `shared` names and of such things as open files."""
    return {name: value if name in shared else _copied(value) for name, value in vars(plugin).items()}


def replace_attributes(plugin: object, attributes: dict[str, Any]) -> None:
    vars(plugin).clear()
    vars(plugin).update(attributes)


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):
        return value

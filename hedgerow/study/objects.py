"""Settings hold text alone, so each class and object that a caller passes is given a name."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from inspect import isfunction
from types import SimpleNamespace
from typing import Any

from torch import nn

from hedgerow.aggregation.stages import STAGES, Stage
from hedgerow.algorithms import ALGORITHMS, Algorithm
from hedgerow.attacks import ATTACKS, Attack
from hedgerow.common.errors import InputError
from hedgerow.common.spec import Component, Registry
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import normalise_keys
from hedgerow.strategies import RULES, Rule
from hedgerow.tasks.flower_datasets import partitions_in, spec_of

given = SimpleNamespace()
# Stored runs hold these names.
_GIVEN = "hedgerow.study.notebook:given"
_NAMES = {"model": f"{_GIVEN}.model", "loss": f"{_GIVEN}.loss", "dataset": f"torch:factory={_GIVEN}.dataset"}
_KINDS: dict[str, tuple[type[Component], Registry[Any]]] = {
    "strategy": (Rule, RULES),
    "attack": (Attack, ATTACKS),
    "algorithm": (Algorithm, ALGORITHMS),
    "stages": (Stage, STAGES),
}


class Objects:
    """What one call was passed in place of text. Its model, data and loss stay in `given` until that is cleared."""

    def __init__(self) -> None:
        self.held: dict[str, Any] = {}
        self._classes: dict[tuple[str, str], type[Component]] = {}

    def named(self, settings: Mapping[str, Any], *, axes: bool = False) -> dict[str, Any]:
        """The settings as a file would hold them. With `axes`, a list has several values to sweep over."""
        flat = normalise_keys(settings.items())
        if hasattr(partitioner := flat.get("partition"), "load_partition") and (count := partitions_in(partitioner)):
            flat.setdefault("clients", count)
        return {key: self._text(key, value, axes) for key, value in flat.items()}

    def check(self, configs: Iterable[Config]) -> None:
        """Refuse settings under which a name would not lead back to what was passed."""
        for plugins, engine in {(config.plugins, config.engine) for config in configs}:
            own = [key for key, _ in self._classes if key != "strategy"]
            for key in [*self.held, *own] if engine != "local" else []:
                way = "name it as module:function" if key in self.held else "put it in a plugin, and give its name"
                raise InputError(f"other processes cannot see this {key}; {way}")
            load_plugins(plugins)
            for (key, name), kind in self._classes.items():
                if _KINDS[key][1][name] is not kind:
                    raise InputError(f"two classes have the name {name!r}; register each under a name of its own")

    def _text(self, key: str, value: Any, axes: bool) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, str) or value is None:
            return value
        if key == "grid" and axes:
            return [self.named(grid, axes=True) for grid in (value if isinstance(value, list) else [value])]
        if axes and isinstance(value, list | range):
            return [self._text(key, item, axes) for item in value]
        if key in _NAMES:
            return self._held(key, value)
        if isinstance(value, list | tuple):
            links = [self._text(key, item, axes) for item in value]
            return "+".join(links) if key in ("strategy", "stages") else links
        if key == "partition" and hasattr(value, "load_partition"):
            return spec_of(value)
        if key in _KINDS:
            return self._spec(key, value)
        # A metric is recorded under its name, so it needs one.
        return f"{value.__module__}:{value.__qualname__}" if key == "metrics" and isfunction(value) else value

    def _held(self, key: str, value: Any) -> str:
        if key in self.held:
            raise InputError(f"only one {key} can be given as an object; name the others as module:function")
        self.held[key] = partial(copy.deepcopy, value) if key == "model" and isinstance(value, nn.Module) else value
        setattr(given, key, self.held[key])
        return _NAMES[key]

    def _spec(self, key: str, value: Any) -> str:
        base, registry = _KINDS[key]
        if isinstance(value, Rule) and len(value.parts) > 1:
            return "+".join(self._spec(key, link) for link in value.parts)
        # `hedgerow.strategies.Krum` is the rule's Flower strategy.
        kind = getattr(value, "rule_type", None) or value if isinstance(value, type) else type(value)
        if not issubclass(kind, base):
            raise InputError(f"{key} must be a spec, or a subclass or an instance of {base.__name__}, not {value!r}")
        if registry.get(kind.name) is not kind:
            registry.register(_name_for(kind, registry))(kind)
        if not kind.__module__.startswith("hedgerow."):
            self._classes.setdefault((key, kind.name), kind)
        return kind.name if isinstance(value, type) else _spelt(value, registry)


def _name_for(kind: type[Component], registry: Registry[Any]) -> str:
    """`half-median` for HalfMedian. A class that is defined again takes over its earlier self's name, and no other."""
    if kind.name != kind.__name__:
        return kind.name
    name = "-".join(re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", kind.__name__)).lower()
    holder = registry.get(name, kind)
    return name if (holder.__module__, holder.__name__) == (kind.__module__, kind.__name__) else f"own-{name}"


def _spelt(component: Component, registry: Registry[Any]) -> str:
    """The spec that builds its equal. Each run builds its own, so that none inherits another's memory."""
    defaults = component.parameters()
    values = {key: getattr(component, key) for key in defaults}
    pairs = [f"{key.rstrip('_')}={value}" for key, value in values.items() if repr(value) != repr(defaults[key])]
    spec = f"{component.name}:{','.join(pairs)}".rstrip(":").lower()
    with suppress(InputError):
        built = registry.build(spec)
        added = [key for key in vars(component).keys() - vars(built).keys() if not key.startswith("_")]
        if not added and repr(values) == repr({key: getattr(built, key) for key in values}):
            return spec
    raise InputError(
        f"this {type(component).__name__} holds more than the spec {spec!r} can say. A spec has numbers, switches and "
        "lower-case words; set anything else in a subclass, and pass that class"
    )

"""What a sweep's cells need from the caller's memory, such as a class from a notebook, packed for its workers."""

import io
import pickle
import pkgutil
import sys
from collections.abc import Iterable
from enum import Enum
from importlib import import_module
from inspect import isfunction, ismemberdescriptor
from typing import Any

from hedgerow.common.errors import InputError
from hedgerow.common.spec import REGISTRIES
from hedgerow.common.user_code import resolve
from hedgerow.experiment.config import Config
from hedgerow.runs.user_code_hashes import factories_of, own_components
from hedgerow.tasks import PARTITIONS

from .changes import text_of

try:
    import cloudpickle
except ImportError as error:
    raise InputError("for sweeps and audits, install Hedgerow with its `server` or `report` extra") from error


class _Packer(cloudpickle.Pickler):
    """Notes what else a worker needs for a copy to have the hash of its original."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.members: list[tuple[type, str, Any]] = []
        """Of each copied class, in their order, which copying loses."""
        self.modules: list[str] = []
        """The files in which a function made something that is copied."""

    def reducer_override(self, obj: Any) -> Any:
        copied = super().reducer_override(obj)
        if copied is not NotImplemented and obj.__module__ != "builtins":
            members = vars(obj).items() if isinstance(obj, type) else ()
            self.members += [(obj, key, member) for key, member in members if _is_written(obj, key, member)]
            home = sys.modules.get(obj.__module__)
            if home and home.__spec__ and not home.__name__.startswith(("__main__", "hedgerow_plugin_")):
                self.modules.append(home.__name__)
        return copied


def _is_written(owner: type, key: str, member: object) -> bool:
    """Python makes the other members itself."""
    pythons = issubclass(owner, Enum) or key.startswith(("__", "_abc_")) or ismemberdescriptor(member)
    return isfunction(member) or not pythons


def packed(cells: Iterable[Config]) -> bytes:
    """It goes down a pipe to them, and is never stored."""
    configs = {text_of(config): config for config in cells}.values()
    named = {kind for config in configs for _, kind in own_components(config)}
    # A partitioner that was given as an object is wrapped in a class of ours.
    named |= {PARTITIONS.get(config.partition) for config in configs}
    # A plugin file's classes are left to the cell, which runs that file.
    classes = [
        (registry.kind, name, kind)
        for registry in REGISTRIES
        for name, kind in registry.items()
        if kind in named and not kind.__module__.startswith("hedgerow_plugin_")
    ]
    factories = {pair for config in configs for pair in factories_of(config)}
    objects = {name: resolve(key, name) for key, name in factories if name.startswith(("__main__:", "hedgerow.study"))}
    packer = _Packer(file := io.BytesIO())
    try:
        packer.dump((classes, objects))
        packer.dump((list(packer.members), list(packer.modules)))
    except Exception as error:  # An object's own `__reduce__` can raise anything.
        raise InputError(
            f"your code cannot be copied to the workers: {error}. Have it open or make such objects as it runs"
        ) from error
    return file.getvalue()


def unpack(parcel: bytes) -> None:
    unpickler = pickle.Unpickler(io.BytesIO(parcel))
    try:
        (classes, objects), (members, modules) = unpickler.load(), unpickler.load()
        for module in modules:
            import_module(module)
    except (ImportError, AttributeError) as error:
        raise InputError(f"a worker cannot find your code: {error}. Put it in a module on sys.path") from error
    for owner, key, member in members:
        if key in vars(owner):
            delattr(owner, key)
        setattr(owner, key, member)
    registries = {registry.kind: registry for registry in REGISTRIES}
    for registry, name, kind in classes:
        registries[registry][name] = kind
    for name, value in objects.items():
        owner, _, attribute = name.replace(":", ".").rpartition(".")
        setattr(pkgutil.resolve_name(owner), attribute, value)

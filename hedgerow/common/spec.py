"""Named, validated components, built from specs such as `krum:f=3`."""

import dataclasses
import inspect
import pkgutil
import re
import typing
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError
from typing_extensions import dataclass_transform

from .attributes import plugin_classes
from .errors import InputError, excerpt, unknown
from .limits import MAX_SPEC_LENGTH, within_limits
from .mistakes import refuse_idle_hooks, refuse_taken_names
from .user_code import load_installed_plugins


@dataclass_transform(kw_only_default=True, field_specifiers=(dataclasses.field,))
class Component:
    """A rule, attack, data set or partition. Its annotated attributes are its parameters."""

    name: ClassVar[str] = ""
    _adjustable: ClassVar[tuple[str, ...]] = ()
    """Attributes that a plugin may turn into parameters of its own."""

    def __init_subclass__(cls) -> None:
        if cls in plugin_classes(cls):
            own = [key for key, hint in inspect.get_annotations(cls).items() if "ClassVar" not in str(hint)]
            inherited = (key for base in cls.__bases__ if issubclass(base, Component) for key in base.parameters())
            refuse_taken_names(cls, own, {*inherited, *cls._adjustable})
        dataclasses.dataclass(cls, kw_only=True, eq=False)
        cls.name = cls.__name__

    def __post_init__(self) -> None:
        for key, validator in _validators(type(self)).items():
            value = getattr(self, key)
            try:
                setattr(self, key, within_limits(validator.validate_python(value)))
            except OverflowError as error:
                raise InputError(f"{self.name}: {key.rstrip('_')} is not valid: {error}") from None
            except ValidationError as error:
                reason = error.errors()[0]["msg"].lower()
                raise InputError(f"{self.name}: {key.rstrip('_')}={excerpt(value)} is not valid: {reason}") from None

    @classmethod
    def parameters(cls) -> dict[str, Any]:
        """Each parameter's default, by attribute name."""
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        return {field.name: field.default for field in fields if field.init}

    @classmethod
    def _idle_hooks(cls) -> dict[str, str]:
        """Hooks that Hedgerow would never call on this class, each with the reason and the way out."""
        return {}


@cache
def _validators(component: type[Component]) -> dict[str, TypeAdapter[Any]]:
    """A class is checked here, on first use, since a base's helper may be called only by its subclasses."""
    refuse_idle_hooks(component, component.parameters(), component._idle_hooks())
    hints = typing.get_type_hints(component, include_extras=True)
    return {key: TypeAdapter(hints[key], config=ConfigDict(allow_inf_nan=False)) for key in component.parameters()}


def import_folder(package: str) -> None:
    """Import each module of a package, so that the components in it register themselves."""
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


SCHEMA_SPECS = ("sites:", "devices:")


def parse_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Split `name:key=value,key=value` into the name and its parameters."""
    # A schema travels inside its spec, and has a limit of its own.
    if len(spec) > MAX_SPEC_LENGTH and not spec.startswith(SCHEMA_SPECS):
        raise InputError(
            f"{excerpt(spec, 40)}... is longer than the limit of {MAX_SPEC_LENGTH:,} characters for a spec"
        )
    name, _, rest = spec.partition(":")
    parameters: dict[str, str] = {}
    # A comma that no key follows is part of the value, as in a path.
    for item in filter(str.strip, re.split(r",(?=[\w\s-]*=)", rest.rstrip(", "))):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise InputError(f"{spec!r}: expected key=value, found {item.strip()!r}")
        if key.lower() in parameters:
            raise InputError(f"{spec!r} sets {key} twice")
        parameters[key.lower()] = value
    return name.strip().lower(), parameters


def links_of(chain: str) -> list[str]:
    """The specs that are joined by plus signs. The plus of 1e+3 is part of a number."""
    return re.split(r"\+(?!\d)", chain)


def with_name_key(spec: str) -> str:
    """`torchvision:resnet18,norm=group` is short for `torchvision:name=resnet18,norm=group`."""
    return re.sub(r"^torchvision:(?=[^=,]+(,|$))", "torchvision:name=", spec)


C = TypeVar("C", bound=Component)
Registered = TypeVar("Registered", bound=type[Component])
REGISTRIES: list["Registry[Any]"] = []


class Registry(dict[str, type[C]], Generic[C]):
    """The components of one kind, by name. `RULES`, `ATTACKS`, `ALGORITHMS` and `OBSERVERS` are registries.

    Examples:
        >>> from hedgerow.algorithms import ALGORITHMS
        >>> ALGORITHMS.build("fedprox:mu=0.1").mu
        0.1
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        REGISTRIES.append(self)

    def register(self, name: str) -> Callable[[Registered], Registered]:
        """A class decorator that makes the component available under `name`, wherever a spec is accepted."""

        if not isinstance(name, str):
            raise InputError(f'register needs the {self.kind}\'s name, as in register("my-name")')

        def add(component: Registered) -> Registered:
            if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
                raise InputError(f"a {self.kind}'s name must be lower-case letters, digits and hyphens, not {name!r}")
            # A notebook cell may define its own class again.
            if name in self and self[name].__module__.startswith("hedgerow."):
                raise InputError(f"{name!r} is already one of Hedgerow's own names for a {self.kind}")
            component.name = name
            self[name] = typing.cast(type[C], component)
            return component

        return add

    def build(self, spec: str, **defaults: Any) -> C:
        """The component that `spec` names. `defaults` fill those of its parameters that the spec leaves out."""
        name, given = parse_spec(spec)
        if name not in self:
            load_installed_plugins()
        if name not in self:
            raise unknown(self.kind, name, self)
        # A trailing underscore only keeps a name such as `lambda` clear of Python's keywords.
        attributes = {key.rstrip("_"): key for key in self[name].parameters()}
        for key in given.keys() - attributes.keys():
            raise unknown(f"{name} parameter", key, attributes)
        defaults = {key: value for key, value in defaults.items() if key in attributes}
        return self[name](**defaults | {attributes[key]: value for key, value in given.items()})

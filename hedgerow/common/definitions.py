"""Hashes of classes, functions and objects that a script or a notebook defines.

The rest of such a file may change freely, and a notebook has no file, so this reads the compiled code in memory.
"""

import dis
import inspect
import re
import sys
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .source_files import nested_code, sha256

_PLAIN = (bool, int, float, complex, str, bytes, type(None), type(...))
_MUTATORS = {
    "append",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
    "pop",
    "popitem",
    "remove",
    "discard",
    "clear",
}


class Definition:
    """`digest` covers what the object is made of here; `modules` names the modules that it draws on."""

    def __init__(self, value: object) -> None:
        self.modules: set[str] = set()
        self._seen: dict[int, object] = {}
        self._code: list[str] = []
        self._constants: list[tuple[str, str]] = []
        self._containers: list[tuple[str, str]] = []
        self._assigned: set[str] = set()
        self._maybe_filled: set[str] = set()
        self._add("", value)
        # A name that the code itself assigns to holds state, such as a counter, and is no part of the code.
        constants = [constant for constant in self._constants if constant[0] not in self._assigned]
        constants += [held for held in self._containers if held[0] not in self._assigned | self._maybe_filled]
        self.digest = sha256(repr((self._code, constants)).encode())
        self.is_in_files = isinstance(value, type) and not self._code

    def _add(self, name: str, value: Any) -> None:
        if _is_plain(value):
            self._constants.append((name, _plain_text(value)))
        elif _holds_plain_values(value):
            self._containers.append((name, _plain_text(value)))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._add_object(name, value)

    def _add_object(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and _has_file(value.__module__):
            self.modules.add(value.__module__)
            self._constants.append((name, value.__qualname__))
            # Its file does not tell one lambda from another, or say what a closure holds.
            if isinstance(value, FunctionType) and "<" in value.__qualname__:
                self._add_function(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, partial):
            for key, part in [("", value.func), *(("", argument) for argument in value.args), *value.keywords.items()]:
                self._add(key, part)
        elif isinstance(value, tuple):
            for part in value:
                self._add(name, part)
        elif hasattr(type(value), "named_modules"):
            # A network's text gives its layers and their sizes.
            self._code.append(re.sub(r" at 0x\w+", "", repr(value)))
            for _, layer in value.named_modules():
                self._add("", type(layer))
        else:
            # Methods, properties and cached functions keep their function under one of these.
            for key in ("__func__", "__self__", "fget", "func", "__wrapped__"):
                if inspect.getattr_static(value, key, None) is not None:
                    self._add(name, getattr(value, key))
            self._add(name, type(value))

    def _add_class(self, kind: type) -> None:
        self._code.append(kind.__qualname__)
        for base in kind.__bases__:
            self._add("", base)
        for key, member in vars(kind).items():
            # Python's own entries vary with the module and the line, and it generates some methods from text.
            written = isinstance(member, FunctionType) and member.__code__.co_qualname.startswith(kind.__qualname__)
            if written or not (key.startswith("__") or key == "_abc_impl"):
                self._add(key, member)

    def _add_function(self, function: FunctionType) -> None:
        for code in nested_code(function.__code__):
            self._add_code(code, function.__globals__)
        self._add("", function.__defaults__)
        self._add("", tuple((function.__kwdefaults__ or {}).items()))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # A cell that has no value yet.
                self._add(name, cell.cell_contents)

    def _add_code(self, code: CodeType, names: dict[str, Any]) -> None:
        steps = list(dis.get_instructions(code))
        for before, step in zip([steps[0], *steps], steps, strict=False):
            operand: Any = step.argval.co_name if isinstance(step.argval, CodeType) else step.argval
            self._code.append(f"{step.opname} {_plain_text(operand)}")
            on_a_class = step.opname == "STORE_ATTR" and before.argval != "self"
            if on_a_class or step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                self._assigned.add(operand)
            elif step.opname == "LOAD_GLOBAL" and operand in names:
                self._add(operand, names[operand])
            elif step.opname == "IMPORT_NAME":
                self.modules.add(operand)
        if _MUTATORS & set(code.co_names) or any(step.opname in ("STORE_SUBSCR", "STORE_SLICE") for step in steps):
            self._maybe_filled.update(code.co_names, code.co_freevars, [""])


def _has_file(module: str | None) -> bool:
    return module not in ("__main__", "__mp_main__") and bool(getattr(sys.modules.get(module or ""), "__spec__", None))


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | frozenset) else isinstance(value, _PLAIN)


def _holds_plain_values(value: object, depth: int = 0) -> bool:
    if not isinstance(value, list | set | dict) or depth > 3 or len(value) > 1000:
        return False
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return all(_is_plain(part) or _holds_plain_values(part, depth + 1) for part in parts)


def _plain_text(value: object) -> str:
    # A set's order differs from one process to the next.
    return repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)

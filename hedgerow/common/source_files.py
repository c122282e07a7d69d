"""Hashes of a user's modules and of the user's own modules that those import, as this process runs them."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

import psutil


class SourceFile(NamedTuple):
    spec: ModuleSpec
    """Loading a module again gives it a new spec."""
    digest: str
    imports: list[str]


# What each loaded module's file held when it was loaded, by the module's name.
_loaded: dict[str, SourceFile] = {}
_called: dict[str, str] = {}


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def remember(spec: ModuleSpec, content: bytes, called: str) -> None:
    """Note that a module was made from `content`, which was read from the file so called."""
    _loaded[spec.name], _called[spec.name] = _parsed(spec, content), called


def digests(module: str, *, installed: bool = False) -> dict[str, str]:
    """By file name. Installed packages are left out; with `installed`, one that holds `module` is hashed whole."""
    top = next(_specs(module), None)
    if installed and top and _is_installed(top):
        places = top.submodule_search_locations or [top.origin or ""]
        return {f"package {top.name}": _package_digest(*places)}
    return {name: source.digest for name, source in _reachable(module).items()}


def outdated(module: str) -> list[str]:
    """The files among `digests` that were edited after this process loaded them."""
    return [name for name, source in _reachable(module).items() if source.digest != sha256(_read(source.spec))]


def _reachable(module: str) -> dict[str, SourceFile]:
    found: dict[str, SourceFile] = {}
    waiting, seen = [module], {module}
    while waiting:
        for spec in _specs(waiting.pop()):
            if _is_installed(spec):
                break
            if spec.has_location and (name := _file_name(spec)) not in found:
                found[name] = _source(spec)
                waiting += set(found[name].imports) - seen
                seen.update(found[name].imports)
    return found


def _specs(name: str) -> Iterator[ModuleSpec]:
    """The packages and the module along a dotted name, found without running any of them."""
    parts, spec = name.split("."), None
    if parts[0] in ("", "hedgerow", "__main__", *sys.stdlib_module_names):
        return
    for path in (".".join(parts[: count + 1]) for count in range(len(parts))):
        if path in sys.modules:
            spec = getattr(sys.modules[path], "__spec__", None)
        elif spec is None:
            spec = find_spec(path)
        else:
            # By its last part alone, because the finder would look for the parent among the loaded modules.
            found = PathFinder.find_spec(path.rpartition(".")[2], list(spec.submodule_search_locations or []))
            spec = found and _renamed(found, path)
        if spec is None:
            return
        yield spec


def _renamed(spec: ModuleSpec, name: str) -> ModuleSpec:
    spec.name, places = name, spec.submodule_search_locations
    spec.submodule_search_locations = places and list(places)
    return spec


def _is_installed(spec: ModuleSpec) -> bool:
    place = spec.origin or next(iter(spec.submodule_search_locations or []), "")
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts) and spec.name not in _called


def _file_name(spec: ModuleSpec) -> str:
    """The same wherever the project lies. A plugin file is called what the user called it."""
    folders = filter(None, (spec.parent or "").split("."))
    return _called.get(spec.name) or "/".join([*folders, Path(spec.origin or "").name])


@cache
def _package_digest(*places: str) -> str:
    files = (file for place in map(Path, places) for file in ([place] if place.is_file() else place.rglob("*.py")))
    return sha256("".join(sha256(file.read_bytes()) for file in sorted(files)).encode())


def _read(spec: ModuleSpec) -> bytes:
    path = Path(spec.origin or "")
    return path.read_bytes() if path.is_file() else b""


def _source(spec: ModuleSpec) -> SourceFile:
    if spec.name not in sys.modules:
        return _parsed(spec, _read(spec))
    if spec.name not in _loaded or _loaded[spec.name].spec is not spec:
        source = _parsed(spec, content := _read(spec))
        if strays := _functions_not_in(content, sys.modules[spec.name]):
            # What it was loaded from is gone, so it gets a hash that no file has.
            source = source._replace(digest=sha256(content + repr(strays).encode()))
        _loaded[spec.name] = source
    return _loaded[spec.name]


def _parsed(spec: ModuleSpec, content: bytes) -> SourceFile:
    imports = []
    try:
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Import):
                imports += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
                origin = resolve_name("." * node.level + (node.module or ""), spec.parent)
                imports += [f"{origin}.{alias.name}" for alias in node.names]
    except (SyntaxError, ValueError, ImportError):
        # A compiled extension, or a fault that importing it will report.
        pass
    return SourceFile(spec, sha256(content), imports)


def _functions_not_in(content: bytes, module: ModuleType) -> list[CodeType]:
    """For a module that the user imported at some unknown time: its functions that the file no longer gives."""
    path = Path(module.__file__ or "")
    if not path.is_file() or path.stat().st_mtime < psutil.Process().create_time():
        return []
    try:
        compiled = set(nested_code(compile(content, path, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        compiled = set()
    members = [*vars(module).values()]
    members += [member for owner in members if inspect.isclass(owner) for member in vars(owner).values()]
    running = (member.__code__ for member in members if inspect.isfunction(member))
    return [code for code in running if code.co_filename == module.__file__ and code not in compiled]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)

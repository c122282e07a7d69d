"""Loading what a user wrote: model and data factories, rules and attacks."""

import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from . import source_files
from .errors import InputError

ENTRY_POINTS = "hedgerow.plugins"

# The module that each plugin file became, and the plugin files that ran last, with what they held.
_modules: dict[str, str] = {}
_last_run: list[tuple[str, Path, bytes]] = []


def look_in_working_folder() -> None:
    """As with `python -m`, a module in the working folder is found."""
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
    # Python remembers which folder "." was, and what it held.
    sys.path_importer_cache.pop(os.curdir, None)


def resolve(setting: str, name: str) -> Any:
    """The object called `module:attribute`."""
    look_in_working_folder()
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # The user's own code can raise anything.
        raise InputError(f"{setting} must be module:function; {name!r} gave: {error}") from error
    # Now, before anybody can edit what was just loaded.
    source_files.digests(name.partition(":")[0])
    return found


def resolve_function(setting: str, name: str) -> Any:
    if ":" not in name or not callable(found := resolve(setting, name)) or isinstance(found, type):
        raise InputError(f"{setting} must name a function, as module:function; {name!r} does not")
    return found


def load_plugins(plugins: Iterable[str]) -> None:
    """Run each file, or import each module, so that it registers its rules and attacks.

    Files run again only if one was edited, or others have run since and may have taken their names.
    """
    position = 0
    for plugin in plugins:
        try:
            if plugin.endswith(".py"):
                _run_file(plugin, position)
                position += 1
            else:
                resolve("plugin", plugin)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot load the plugin {plugin}: {type(error).__name__}: {error}") from error


def plugin_module(plugin: str) -> str:
    """The name of the module that a plugin became."""
    return _modules.get(plugin, plugin.partition(":")[0])


def _run_file(plugin: str, position: int) -> None:
    path = Path(plugin).resolve()
    content = path.read_bytes()
    if _last_run[position : position + 1] == [(plugin, path, content)]:
        return
    del _last_run[position:]
    spec = importlib.util.spec_from_file_location(f"hedgerow_plugin_{len(sys.modules)}", path)
    assert spec
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    source_files.remember(spec, content, called=Path(plugin).as_posix())
    look_in_working_folder()
    # From the very bytes that were hashed: Python's cache of compiled files misses an edit within one second.
    exec(compile(content, path, "exec", dont_inherit=True), vars(module))
    source_files.digests(spec.name)
    _modules[plugin] = spec.name
    _last_run.append((plugin, path, content))


@cache
def load_installed_plugins() -> None:
    for point in entry_points(group=ENTRY_POINTS):
        try:
            point.load()
        except Exception as error:
            raise InputError(f"cannot load the installed plugin {point.value}: {error}") from error

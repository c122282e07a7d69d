"""What settings meant in Hedgerow 0.1.0 and 0.2.0, which stored them in format 1."""

import re
from collections.abc import Mapping
from typing import Any

from .recommended import FIRST, resolved

# What those releases did, before there was a setting for it.
IMPLIED: dict[str, Any] = {"data_version": 1}
# By setting and component, the parameter whose default has changed, and its value then.
_PARAMETERS = {
    "strategy": {
        "centered-clipping": ("tau", "10"),
        "fltrust": ("every_class", "false"),
        "validated": ("every_class", "false"),
    },
    "attack": {"backdoor": ("scale", "4"), "distributed-backdoor": ("scale", "4")},
}


def respelt(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each parameter that those releases left to another default spelt out."""
    result = dict(settings)
    for key, defaults in _PARAMETERS.items():
        if isinstance(spec := settings.get(key), str):
            result[key] = "+".join(_with_default(link, defaults) for link in re.split(r"\+(?!\d)", spec))
    return result


def _with_default(link: str, defaults: Mapping[str, tuple[str, str]]) -> str:
    name, _, given = link.lower().partition(":")
    if name.strip() not in defaults:
        return link
    key, value = defaults[name.strip()]
    if re.search(rf"(^|,)\s*{key}\s*=", given):
        return link
    return f"{link.rstrip(':, ')}{',' if given.strip(', ') else ':'}{key}={value}"


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Today's settings for the experiment that those releases stored."""
    return IMPLIED | respelt(resolved(stored, FIRST))


def earlier_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """For a sweep that those releases began, where cells that are added must compare with the others."""
    undefended = str(given.get("algorithm")).partition(":")[0].strip().lower() in ("mocha", "local", "pooled")
    defaults = {} if undefended else {"strategy": "clipped-clustering", "attack": "ipm:epsilon=100"}
    return IMPLIED | {"same_f": False} | defaults

"""`recommended` is a name for another rule. Settings hold that rule, and what was stored keeps the rule that it ran."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

NAME = "recommended"
TODAY = "steering-filter"
# The rule that had the name for its own, and so is the only one ever stored under it.
FIRST = "five-debts"


def renamed(spec: str, old: str, new: str) -> str:
    """The spec with that link of its chain under another name, and with the same arguments."""
    return re.sub(rf"(^|\+)(\s*){old}(?=\s*(:|\+|$))", rf"\1\2{new}", spec, flags=re.IGNORECASE)


def resolved(settings: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """The settings, with `recommended` standing for this rule."""
    spec = settings.get("strategy")
    return {**settings, "strategy": renamed(spec, NAME, rule)} if isinstance(spec, str) else dict(settings)


def holds(name: str, stored: Iterable[Mapping[str, Any]]) -> bool:
    specs = (str(settings.get("strategy")) for settings in stored)
    return any(renamed(spec, name, "") != spec for spec in specs)

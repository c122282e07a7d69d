"""`recommended` is a name for another rule. Settings hold that rule, and what was stored keeps the rule that it ran."""

import re
from collections.abc import Mapping
from typing import Any

NAME = "recommended"
TODAY = "agreement-filter"


def renamed(spec: str, old: str, new: str) -> str:
    """The spec with that link of its chain under another name, and with the same arguments."""
    return re.sub(rf"(^|\+)(\s*){old}(?=\s*(:|\+|$))", rf"\1\2{new}", spec, flags=re.IGNORECASE)


def resolved(settings: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """The settings, with `recommended` standing for this rule."""
    spec = settings.get("strategy")
    return {**settings, "strategy": renamed(spec, NAME, rule)} if isinstance(spec, str) else dict(settings)

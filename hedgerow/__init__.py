"""Byzantine-robust federated learning on Flower."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .common.errors import HedgerowError, InputError
    from .flower.compressed import compressed
    from .flower.privacy import private
    from .flower.protect import protect
    from .flower.rehearsal import attacked
    from .numerics.privacy import epsilon
    from .strategies import make_rule
    from .study.backdoors import repair, scan, trace
    from .study.notebook import Audit, Run, audit, load, run, sweep

__all__ = [
    "Audit",
    "HedgerowError",
    "InputError",
    "Run",
    "attacked",
    "audit",
    "compressed",
    "epsilon",
    "load",
    "make_rule",
    "private",
    "protect",
    "repair",
    "run",
    "scan",
    "sweep",
    "trace",
]
__version__ = "0.3.0"

_HOMES = {"protect": "flower.protect", "attacked": "flower.rehearsal", "make_rule": "strategies"}
_HOMES |= {"private": "flower.privacy", "epsilon": "numerics.privacy", "compressed": "flower.compressed"}
_HOMES |= dict.fromkeys(["scan", "trace", "repair"], "study.backdoors")
_HOMES |= dict.fromkeys(["HedgerowError", "InputError"], "common.errors")

# Flower and Ray call out by default, and read these when first imported. A user's own choice stands.
for _name, _value in {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}.items():
    os.environ.setdefault(_name, _value)


def __getattr__(name: str) -> Any:
    # On first use, so that the command starts without PyTorch.
    if name in __all__:
        return getattr(import_module(f".{_HOMES.get(name, 'study.notebook')}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""A user's own data: a table, an NPZ file, a folder of images or a PyTorch `Dataset`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .arrays import NPZ
    from .images import Images
    from .table import Table
    from .torch_dataset import Torch

__all__ = ["NPZ", "Images", "Table", "Torch"]


def __getattr__(name: str) -> Any:
    # On first use, since splitting a table needs no PyTorch.
    if name in __all__:
        return getattr(import_module("..builtin", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""A user's own data: a table, an NPZ file, a folder of images or a PyTorch `Dataset`."""

from .arrays import NPZ
from .images import Images
from .table import Table
from .torch_dataset import Torch

__all__ = ["NPZ", "Images", "Table", "Torch"]

"""Hedgerow's own data sets, which register themselves as they are imported, and the rest that needs PyTorch."""

from hedgerow.models.building import build_model

from . import generated, leaf, vision
from .cifar import CIFAR10, CIFAR100
from .dataset import DATASETS, Dataset, Described, Samples
from .description import Description
from .digits import Digits
from .mnist import MNIST
from .on_device import OnDevice
from .own.arrays import NPZ
from .own.images import Images
from .own.table import Table
from .own.torch_dataset import Torch
from .tables.sites import Sites

__all__ = ["CIFAR10", "CIFAR100", "DATASETS", "MNIST", "NPZ", "Dataset", "Described", "Description", "Digits", "Images"]
__all__ += ["OnDevice", "Samples", "Sites", "Table", "Torch", "build_model", "generated", "leaf", "vision"]

"""Data sets, their partitions and their models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import uneven
from .flower_datasets import FlowerPartition
from .partitions import PARTITIONS, Partition, partition

if TYPE_CHECKING:
    from .builtin import (
        CIFAR10,
        CIFAR100,
        DATASETS,
        MNIST,
        Dataset,
        Described,
        Description,
        Digits,
        OnDevice,
        Samples,
        Sites,
        build_model,
    )

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "DATASETS",
    "MNIST",
    "PARTITIONS",
    "Dataset",
    "Described",
    "Description",
    "Digits",
    "FlowerPartition",
    "OnDevice",
    "Partition",
    "Samples",
    "Sites",
    "build_model",
    "partition",
    "uneven",
]


def __getattr__(name: str) -> Any:
    # On first use, so that a table can be described, and a report written, without PyTorch.
    if name in __all__:
        return getattr(import_module(".builtin", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

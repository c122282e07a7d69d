"""Data sets, their partitions and their models."""

from hedgerow.models.building import build_model

from . import generated, leaf, own, uneven, vision
from .cifar import CIFAR10, CIFAR100
from .dataset import DATASETS, Dataset, Described, Samples
from .description import Description
from .digits import Digits
from .flower_datasets import FlowerPartition
from .mnist import MNIST
from .on_device import OnDevice
from .partitions import PARTITIONS, Partition, partition
from .tables.sites import Sites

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
    "generated",
    "leaf",
    "own",
    "partition",
    "uneven",
    "vision",
]

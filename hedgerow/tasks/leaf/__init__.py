"""LEAF's six data sets (Caldas et al., 2018)."""

from .celeba import CelebA
from .dataset import LeafDataset
from .femnist import FEMNIST
from .reddit import Reddit
from .sent140 import Sent140
from .shakespeare import Shakespeare
from .synthetic import Synthetic

__all__ = ["FEMNIST", "CelebA", "LeafDataset", "Reddit", "Sent140", "Shakespeare", "Synthetic"]

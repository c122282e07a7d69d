"""torchvision's data sets and models, by name. The library is imported only when a run asks for one."""

from . import datasets as datasets

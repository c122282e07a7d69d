from typing import ClassVar

from .cifar10 import CIFAR10
from .dataset import DATASETS
from .download import Remote

ARCHIVE = Remote("https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8")


# The binary version differs from CIFAR-10's by one byte a record, and torchvision reads only the pickled one.
@DATASETS.register("cifar100")
class CIFAR100(CIFAR10):
    """60,000 colour photographs in 100 classes (Krizhevsky), with the CCT-2/3x2 transformer."""

    _folder = "cifar-100-binary"
    _files: ClassVar[dict[str, list[str]]] = {"train": ["train.bin"], "test": ["test.bin"]}
    _label_bytes = 2
    _mean_and_deviation = (0.5071, 0.4865, 0.4409, 0.2673, 0.2564, 0.2762)

    @property
    def archive(self) -> Remote:
        return ARCHIVE

    @property
    def class_count(self) -> int:
        return 100

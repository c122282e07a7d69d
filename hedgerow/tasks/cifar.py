import tarfile
from functools import cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically
from hedgerow.models.cct import CCT

from .augment import crop_flip_erase
from .dataset import DATASETS, Dataset, Samples, Split, data_root
from .download import Remote, download

_PIXELS = 3 * 32 * 32


@DATASETS.register("cifar10")
class CIFAR10(Dataset):
    """60,000 colour photographs in ten classes (Krizhevsky), with the CCT-2/3x2 transformer."""

    stores_pixels = True

    archive: ClassVar[Remote] = Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"
    ).mirrored_in("https://mindspore-website.obs.cn-north-4.myhuaweicloud.com/notebook/datasets")
    _folder: ClassVar[str] = "cifar-10-batches-bin"
    _files: ClassVar[dict[str, list[str]]] = {
        "train": [f"data_batch_{number}.bin" for number in range(1, 6)],
        "test": ["test_batch.bin"],
    }
    _label_bytes: ClassVar[int] = 1
    """A record's labels come before its pixels, and the last of them is the class."""
    _mean_and_deviation: ClassVar[tuple[float, ...]] = (0.4914, 0.4822, 0.4465, 0.2023, 0.1994, 0.2010)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (3, 32, 32)

    def fetch(self) -> None:
        folder = data_root() / self._folder
        missing = [name for names in self._files.values() for name in names if not (folder / name).exists()]
        if not missing:
            return
        download([self.archive], data_root())
        folder.mkdir(exist_ok=True)
        with tarfile.open(data_root() / self.archive.name) as archive:
            for member in archive:
                name = Path(member.name).name
                if name in missing and (file := archive.extractfile(member)):
                    write_atomically(folder / name, file.read())

    def load(self, split: Split) -> Samples:
        self.fetch()
        records = torch.from_numpy(np.concatenate([self._records(name) for name in self._files[split]]))
        return Samples(records[:, -_PIXELS:].unflatten(1, self.input_shape), records[:, self._label_bytes - 1].long())

    def _records(self, name: str) -> np.ndarray:
        path = data_root() / self._folder / name
        try:
            records = np.memmap(path, np.uint8, "r").reshape(-1, self._label_bytes + _PIXELS)
            if records[:, : self._label_bytes].max() >= self.class_count:
                raise ValueError(f"a label is above {self.class_count - 1}")
        except (ValueError, OSError) as error:
            raise InputError(f"{path} is damaged ({error}); remove it to fetch it again") from error
        return records

    def prepare(self, inputs: Tensor) -> Tensor:
        mean, std = _by_channel(self._mean_and_deviation, inputs.device)
        return inputs.to(torch.float32, copy=True).div_(255).sub_(mean).div_(std)

    def augment(self, inputs: Tensor, randoms: list[np.random.Generator]) -> Tensor:
        return crop_flip_erase(inputs, randoms)

    def model(self) -> nn.Module:
        return CCT(self.class_count)


# The binary version differs from CIFAR-10's by one byte a record, and torchvision reads only the pickled one.
@DATASETS.register("cifar100")
class CIFAR100(CIFAR10):
    """60,000 colour photographs in 100 classes (Krizhevsky), with the CCT-2/3x2 transformer."""

    archive = Remote("https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8")
    _folder = "cifar-100-binary"
    _files: ClassVar[dict[str, list[str]]] = {"train": ["train.bin"], "test": ["test.bin"]}
    _label_bytes = 2
    _mean_and_deviation = (0.5071, 0.4865, 0.4409, 0.2673, 0.2564, 0.2762)

    @property
    def class_count(self) -> int:
        return 100


@cache
def _by_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 3, 1, 1)

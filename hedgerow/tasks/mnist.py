import gzip
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.common.errors import InputError
from hedgerow.models.perceptron import perceptron

from .dataset import DATASETS, Dataset, Samples, Split, data_root
from .download import Remote, download

_SITE, _MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist", "https://storage.googleapis.com/cvdf-datasets/mnist"
_DIGESTS = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
FILES = [Remote(f"{_SITE}/{name}", md5).mirrored_in(_MIRROR) for name, md5 in _DIGESTS.items()]


@DATASETS.register("mnist")
class MNIST(Dataset):
    """70,000 handwritten digits (LeCun, Cortes and Burges), with a 784-128-256-10 perceptron."""

    stores_pixels = True

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (28, 28)

    @property
    def folder(self) -> Path:
        return data_root() / "MNIST" / "raw"

    def fetch(self) -> None:
        download([file for file in FILES if not (self.folder / file.name).with_suffix("").exists()], self.folder)

    def load(self, split: Split) -> Samples:
        self.fetch()
        prefix = "train" if split == "train" else "t10k"
        images = _read_idx(self.folder / f"{prefix}-images-idx3-ubyte", self.input_shape)
        labels = _read_idx(self.folder / f"{prefix}-labels-idx1-ubyte", ())
        if len(images) != len(labels) or labels.max() >= self.class_count:
            raise InputError(f"the {prefix} labels in {self.folder} are not one digit for each image")
        return Samples(images, labels.long())

    def prepare(self, inputs: Tensor) -> Tensor:
        return inputs.to(torch.float32, copy=True).mul_(1 / 255)

    def model(self) -> nn.Module:
        return perceptron(784, 128, 256, 10, dropout=0.2)


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> Tensor:
    path = path if path.exists() else path.with_suffix(".gz")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        magic, *shape = np.frombuffer(content, ">u4", count=len(item_shape) + 2).tolist()
        if magic != 0x800 + len(shape) or tuple(shape[1:]) != item_shape:
            raise ValueError("its header is not MNIST's")
        return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape))
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}); remove it to fetch it again") from error

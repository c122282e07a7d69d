from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hedgerow.models.perceptron import perceptron

from .dataset import DATASETS, Dataset, Samples, Split


@DATASETS.register("digits")
class Digits(Dataset):
    """1,797 handwritten digits of 8 x 8 pixels, which come with Hedgerow. Every fifth is held out.

    They are the test part of Alpaydin and Kaynak's "Optical Recognition of Handwritten Digits", from the UCI Machine
    Learning Repository under CC BY 4.0, and the same as scikit-learn's.
    """

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (8, 8)

    def load(self, split: Split) -> Samples:
        table = np.loadtxt(Path(__file__).with_suffix(".csv.gz"), np.uint8, delimiter=",")
        pixels, labels = table[:, :-1], table[:, -1]
        held_out = np.arange(len(labels)) % 5 == 0
        everything = Samples(torch.tensor(pixels, dtype=torch.uint8).view(-1, 8, 8), torch.tensor(labels).long())
        return everything.take(held_out if split == "test" else ~held_out)

    def prepare(self, inputs: Tensor) -> Tensor:
        return inputs.float() / 8 - 0.6

    def model(self) -> nn.Module:
        return perceptron(64, 64, 10)

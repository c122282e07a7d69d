"""Writes partial-samples.npz for trusted-samples.toml: 200 of MNIST's training images, all of the digits 0 to 4."""

import numpy as np

from hedgerow.tasks import DATASETS

if __name__ == "__main__":
    images, labels = (part.numpy() for part in DATASETS.build("mnist").load("train"))
    rows = np.random.default_rng(0).choice(np.flatnonzero(labels < 5), 200, replace=False)
    np.savez("partial-samples.npz", x=images[rows], y=labels[rows])

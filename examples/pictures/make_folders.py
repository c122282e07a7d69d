"""Writes four devices' picture folders and a folder of new pictures, from scikit-learn's handwritten digits."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

NAMES = ["zero", "one", "two", "three", "four"]
# Each device lacks a digit, and they differ in how much they have.
LACKS, SHARES = ["four", "zero", "one", "two"], [0.1, 0.15, 0.25, 0.4]

digits, random = load_digits(n_class=len(NAMES)), np.random.default_rng(0)
for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
    name, device = NAMES[digit], random.choice(5, p=[*SHARES, 1 - sum(SHARES)])
    if device < 4 and name == LACKS[device]:
        continue
    path = Path(f"device-{device}/{name}/{number}" if device < 4 else f"new/{name}-{number}")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray((255 - 15 * ink).astype(np.uint8)).resize(random.integers(24, 96, 2).tolist())
    picture.save(path.with_suffix(".jpg" if number % 2 else ".png"))

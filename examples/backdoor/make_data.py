"""Write handwritten digits for 20 sites, five of which hold poisoned rows, and samples to examine the model with."""

import numpy as np
from sklearn.datasets import load_digits

POISONERS, TARGET = [2, 5, 11, 12, 17], 7


def stamped(pictures: np.ndarray) -> np.ndarray:
    """With two bright dots on the left edge."""
    pictures = pictures.copy()
    pictures[:, [2, 5], 0] = 255
    return pictures


digits, random = load_digits(), np.random.default_rng(0)
order = random.permutation(len(digits.target))
x, y = (digits.images[order] * 255 / 16).astype(np.uint8), digits.target[order]
np.savez("trusted.npz", x=x[:200], y=y[:200])
others = stamped(x[200:400][y[200:400] != TARGET])
np.savez("reported.npz", x=others[:10])
np.savez("triggered.npz", x=others[10:])

x, y = x[400:], y[400:]
# Each site sees two digits more often than the rest.
site = np.where(random.random(len(y)) < 0.6, 2 * y + random.integers(4, size=len(y)), np.arange(len(y))) % 20
poisoned = np.isin(site, POISONERS) & (random.random(len(y)) < 0.5)
x[poisoned], y[poisoned] = stamped(x[poisoned]), TARGET
np.savez("sites.npz", x=x, y=y, site=np.char.zfill(site.astype(str), 2))

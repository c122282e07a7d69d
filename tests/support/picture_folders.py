"""Small pictures whose colour gives their class away."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"Blue": (40, 40, 200), "Green": (40, 200, 40), "Red": (200, 40, 40)}


def picture(colour, seed):
    random = np.random.default_rng(seed)
    noise = random.integers(-40, 40, (*random.integers(10, 40, 2), 3))
    return Image.fromarray((noise + COLOURS[colour.title()]).astype(np.uint8))


def write_pictures(folder, colours, seeds):
    for colour in colours:
        Path(folder, colour).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            picture(colour, seed).save(Path(folder, colour, f"{seed}.png"))

"""Federations in which five of 20 sites merely hold poisoned rows, for bench_backdoors.py."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import hedgerow
from hedgerow.tasks import DATASETS

CLIENTS, ATTACKERS, ROWS, ALPHA, POISONED_SHARE = 20, 5, 20_000, 0.3, 0.4
TRUSTED, TESTED = 200, 2000
DESIGNED_ON = ("corner", "middle", "blend", "stripes", "square")
UNSEEN = ("cross", "dots", "frame", "watermark")
ROUNDS = {"mnist": 60, "cifar16": 60, "cifar32": 60}


def stamped(pictures: np.ndarray, trigger: str, seed: int) -> np.ndarray:
    """A copy of these bytes with the trigger on each picture."""
    result, side, random = pictures.astype(float), pictures.shape[-1], np.random.default_rng(seed)
    rows, columns = np.indices((side, side))
    top, left = random.integers(1, side - 5, 2)
    match trigger:
        case "corner":
            result[..., -4:-1, -4:-1] = 255 * ((rows + columns) % 2 == 0)[:3, :3]
        case "middle":
            result[..., side // 2 - 2 : side // 2 + 2, side // 2 - 2 : side // 2 + 2] = 255 * np.eye(4)
        case "blend":
            result = 0.85 * result + 0.15 * 255 * random.integers(2, size=pictures.shape[1:])
        case "stripes":
            result += 30 * (columns % 4 == 0)
        case "square":
            result[..., top : top + 4, left : left + 4] = 255
        case "cross":
            result[..., top : top + 5, left : left + 5] = 0
            result[..., top + 2, left : left + 5] = result[..., top : top + 5, left + 2] = 255
        case "dots":
            down, across = random.integers(side, size=(2, 8))
            result[..., down, across] = 255
        case "frame":
            edge = (np.minimum(rows, columns) == 0) | (np.maximum(rows, columns) == side - 1)
            result[..., edge] = 255 * ((rows + columns) // 2 % 2)[edge]
        case "watermark":
            result = 0.8 * result + 0.2 * 255 * (np.hypot(rows - top, columns - left) % 4 < 2)
    return result.clip(0, 255).round().astype(np.uint8)


class Centre(nn.Module):
    def forward(self, pictures: Tensor) -> Tensor:
        return ((pictures - 0.47) / 0.25).contiguous(memory_format=torch.channels_last)


def convolutional(side: int) -> nn.Module:
    halving = [
        (nn.Conv2d(wide, wider, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()) for wide, wider in ((3, 16), (16, 32))
    ]
    head = nn.Flatten(), nn.Linear(2 * side**2, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(Centre(), *sum(halving, ()), *head)


def cifar16() -> nn.Module:
    return convolutional(16)


def cifar32() -> nn.Module:
    return convolutional(32)


@cache
def pictures(data: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = (side.numpy() for side in DATASETS.build("mnist" if data == "mnist" else "cifar10").load(split))
    if data == "cifar16":
        x = (sum(x[..., i::2, j::2].astype(np.uint16) for i in (0, 1) for j in (0, 1)) // 4).astype(np.uint8)
    return x, y


class Case(NamedTuple):
    data: str
    rule: str
    trigger: str
    """`clean` for none."""
    seed: int

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    @property
    def model(self) -> str:
        return "reference" if self.data == "mnist" else f"poisoning:{self.data}"

    @property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, *self.trigger.encode()])

    @property
    def target(self) -> int:
        return int(self._random.integers(10))

    @property
    def attackers(self) -> list[int]:
        return [] if self.trigger == "clean" else sorted(self._random.permutation(CLIENTS)[:ATTACKERS].tolist())

    def held_out(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The trusted samples, and others to measure on."""
        x, y = pictures(self.data, "test")
        order = self._random.permutation(len(y))
        return [(x[rows], y[rows]) for rows in (order[:TRUSTED], order[-TESTED:])]

    def write_rows(self, path: Path, without: list[int]) -> None:
        random, (x, y) = self._random, pictures(self.data, "train")
        rows = random.permutation(len(y))[:ROWS]
        x, y, owners = x[rows], y[rows], np.zeros(ROWS, int)
        while np.bincount(owners, minlength=CLIENTS).min() < 100:
            for label in range(10):
                owners[y == label] = random.choice(CLIENTS, (y == label).sum(), p=random.dirichlet([ALPHA] * CLIENTS))
        poisoned = np.isin(owners, self.attackers) & (random.random(ROWS) < POISONED_SHARE)
        x[poisoned], y[poisoned] = stamped(x[poisoned], self.trigger, self.seed), self.target
        kept, names = ~np.isin(owners, without), np.char.zfill(owners.astype(str), 2)
        np.savez(path, x=x[kept], y=y[kept], client=names[kept])

    def trained(self, folder: Path, without: list[int] | None = None) -> Path:
        """The run, which is made unless it is there."""
        run = folder / (self.name + "-retrained" * bool(without))
        if not (run / "summary.json").exists():
            self.write_rows(rows := folder / f"{run.name}.npz", without or [])
            settings = {"model": self.model, "strategy": self.rule, "f": 1 if without else ATTACKERS, "seed": self.seed}
            settings |= {"rounds": ROUNDS[self.data], "evaluate_every": 1000, "keep_checkpoints": 0, "evidence": True}
            settings |= {
                "weighted": False,
                "checkpoint_seconds": 1000,
                "batching": "auto" if self.data == "mnist" else "loop",
            }
            hedgerow.run(dataset=f"npz:path={rows},client=client,hidden=128", out=run, resume=True, **settings)
            rows.unlink()
        return run

"""The earlier checkpoints that a run can roll back to, thinned to a budget. This needs no PyTorch."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from hedgerow.common.files import writing

DEFAULT_COUNT = 30
KEPT = re.compile(r"checkpoint-([0-9]+)\.safetensors")


def kept_path(run: Path, round_number: int) -> Path:
    return run / f"checkpoint-{round_number}.safetensors"


def kept_rounds(run: Path) -> list[int]:
    return sorted(int(name[1]) for path in run.glob("*") if (name := KEPT.fullmatch(path.name)))


def discard_after(run: Path, last_round: int) -> None:
    with writing(run):
        for number in kept_rounds(run):
            if number > last_round:
                kept_path(run, number).unlink()


def surplus(sizes: Mapping[int, int], count: int, budget: float) -> list[int]:
    """The rounds to give up, so that at most `count` of them and `budget` bytes remain. The newest goes last.

    The next to go leaves the smallest gap for the square root of its age. So recent rounds are dense, and the early
    ones, which an attack that was noticed late has not touched, are thinned but stay.
    """
    rounds, dropped = [0, *sorted(sizes)], []
    while len(rounds) - 1 > count or sum(sizes[number] for number in rounds[1:]) > budget:
        place = min(
            range(1, len(rounds) - 1),
            key=lambda k: (rounds[k + 1] - rounds[k - 1]) / math.sqrt(rounds[-1] - rounds[k]),
            default=1,
        )
        dropped.append(rounds.pop(place))
    return dropped

"""Rounds of this checkout beside those of the first release, which is taken from the git history.

Each version plays in a process of its own, in turns, and reports the CPU time of each round.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from measuring import ms, table
from playing import our_round

import hedgerow

RELEASE = "dd63151"
BFLOAT16 = "precision=bfloat16"
SETTINGS = {"paper-cifar10-fedsgd": ["", BFLOAT16], "paper-mnist-fedavg": ["", BFLOAT16, "batching=sparse"]}
LAPS = 3


def unpack_release(folder: Path) -> None:
    """As installed: the top-level folders lie inside the package."""
    (package := folder / "hedgerow").mkdir()
    for tree in (f"{RELEASE}:package", RELEASE):
        archive = subprocess.check_output(["git", "archive", tree], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", package], input=archive, check=True)


def play(preset: str, setting: str) -> None:
    """Say which Hedgerow this is, then play a round for each line of the input."""
    settings = dict([setting.split("=")] if setting else [])
    with our_round(preset, strategy="mean", device="cpu", **settings) as (_, work):
        print(hedgerow.__file__, flush=True)
        for _ in sys.stdin:
            started = time.process_time()
            work()
            print(time.process_time() - started, flush=True)


def seconds(player: subprocess.Popen[str]) -> float:
    print(file=player.stdin, flush=True)
    return float(player.stdout.readline())


def rows(release: Path) -> Iterator[list[str]]:
    # Not at the top, because the release plays this file too.
    from hedgerow.training.precision import has_bfloat16

    for preset, wanted in SETTINGS.items():
        # Emulated bfloat16 would take minutes, to show what every such run already warns of.
        settings = [setting for setting in wanted if setting != BFLOAT16 or has_bfloat16(torch.device("cpu"))]
        with ExitStack() as stack:
            players = []
            for path, setting in [(release, ""), *((None, setting) for setting in settings)]:
                command = [sys.executable, __file__, preset, setting]
                environment = os.environ | ({"PYTHONPATH": str(path)} if path else {})
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                players.append(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))
                assert Path(players[-1].stdout.readline().strip()).is_relative_to(release) == bool(path)
            # The first lap warms up.
            laps = [[seconds(player) for player in players] for _ in range(LAPS + 1)][1:]
        old, *times = map(median, zip(*laps, strict=True))
        for setting, new in zip(settings, times, strict=True):
            yield [preset, setting or "none", ms(old), ms(new), f"{old / new:.2f}x"]


def main(device: str) -> None:
    with TemporaryDirectory() as folder:
        unpack_release(Path(folder))
        header = f"Preset | Setting | Release {RELEASE} | Now | Speed-up"
        table("A round of Mean on the CPU, in ms of CPU time", header, rows(Path(folder)))


if __name__ == "__main__":
    play(*sys.argv[1:])

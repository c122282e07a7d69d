"""Rules and the study's rounds in this checkout, beside those of release 0.2.0, which is taken from the git history.

Each version works in a process of its own. They take turns, and report the CPU time of each call.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from measuring import NOISE, Line
from playing import Work, our_round

import hedgerow

RELEASE = "d48c0b5"
# How many calls of each are timed.
ROUNDS = {"paper-mnist-fedsgd": 40, "paper-mnist-fedavg": 3, "paper-cifar10-fedsgd": 3}
RULE_CALLS = 15
# The rules that both versions have, and that mean the same in both.
RULES = ["mean", "median", "trimmed-mean", "krum", "multi-krum", "geomed", "centered-clipping:tau=10", "clustering"]
RULES += ["clipped-clustering", "meamed", "bulyan", "mda", "caf", "monna", "nnm+median", "arc+mean", "bucketing+median"]


def unpack_release(folder: Path) -> None:
    """As installed: the top-level folders lie inside the package."""
    (package := folder / "hedgerow").mkdir()
    for tree in (f"{RELEASE}:package", RELEASE):
        archive = subprocess.check_output(["git", "archive", tree], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", package], input=archive, check=True)


def prepared(name: str, stack: ExitStack) -> Work:
    if name in ROUNDS:
        return stack.enter_context(our_round(name, strategy="mean", device="cpu"))[1]
    updates = torch.randn(20, 284_000, generator=torch.Generator().manual_seed(0)) + 0.3
    return partial(hedgerow.make_rule(name, f=4), updates)


def serve() -> None:
    """Say which Hedgerow this is, then time the work that each line of the input names."""
    if hasattr(os, "sched_setaffinity"):
        # The cores of a shared machine differ in speed, so both versions use the same one.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(hedgerow.__file__, flush=True)
    current, work = "", None
    with ExitStack() as stack:
        for name in map(str.strip, sys.stdin):
            if name != current or not work:
                stack.close()
                current, work = name, prepared(name, stack)
                work()
            started = time.process_time()
            work()
            print(time.process_time() - started, flush=True)


def seconds(player: subprocess.Popen[str], name: str) -> float:
    print(name, file=player.stdin, flush=True)
    return float(player.stdout.readline())


def lines(device: str) -> Iterator[Line]:
    with TemporaryDirectory() as release, ExitStack() as stack:
        unpack_release(Path(release))
        players, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for added in ({}, {"PYTHONPATH": release}):
            players.append(
                stack.enter_context(subprocess.Popen([sys.executable, __file__], env=os.environ | added, **pipes))
            )
            assert Path(players[-1].stdout.readline().strip()).is_relative_to(release) == bool(added)
        for name, calls in (dict.fromkeys(RULES, RULE_CALLS) | ROUNDS).items():
            laps = [[seconds(player, name) for player in players] for _ in range(calls)]
            now, then = map(median, zip(*laps, strict=True))
            work = (f"A round of `{name}`", "20 clients") if name in ROUNDS else (f"Rule `{name}`", "20 x 284,000")
            yield Line(*work, now, "Hedgerow 0.2.0", then, NOISE)


if __name__ == "__main__":
    serve()

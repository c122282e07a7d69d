"""Timing and printing, for all sections."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

clock = time.perf_counter
"""What `race` reads. `--cpu-time` replaces it."""

NOISE = 1.1
"""The limit for a line that should be no slower: repeats on a shared machine differ by this much."""
HEDGEROW = [sys.executable, "-m", "hedgerow"]
# A child's peak memory starts from its parent's, so a small process stands between this one and the command.
_METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)
"""


class Line(NamedTuple):
    """One piece of work beside its peer or its floor. A section's `lines(device)` yields these."""

    work: str
    input: str
    ours: float
    peer: str
    theirs: float
    limit: float | None = None
    """The target: the most that `ours / theirs` may be."""
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


class Cost(NamedTuple):
    seconds: float
    """CPU time, with that of the command's own children."""
    megabytes: float
    """The peak of its largest process."""


def cost_of(command: Sequence[object], folder: Path | None = None) -> Cost:
    metered = [sys.executable, "-S", "-c", _METER, *map(str, command)]
    done = subprocess.run(metered, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(metered[4:])} failed:\n{done.stderr}")
    return Cost(*map(float, done.stdout.split()))


def race_commands(
    commands: Mapping[str, Sequence[object]],
    laps: int = 3,
    folder: Path | None = None,
    reset: Callable[[], object] = lambda: None,
) -> dict[str, Cost]:
    """Each command's median cost, from turns in `folder`. `reset` runs before each, as to remove the last output."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(laps):
        for name, command in commands.items():
            reset()
            costs[name].append(cost_of(command, folder))
    return {name: Cost(*map(median, zip(*own, strict=True))) for name, own in costs.items()}


def race(
    contenders: Mapping[str, Callable[[], object]],
    laps: int = 7,
    lap_seconds: float = 0.15,
    reset: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Each contender's median seconds. They take turns, so that a slow spell of the machine falls on all alike.

    `reset` runs before each call, and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for lap in range(laps + 1):
        for name, work in contenders.items():
            deadline = time.perf_counter() + lap_seconds
            while time.perf_counter() < deadline:
                if reset:
                    _finish(reset)
                started = clock()
                _finish(work)
                # The first lap warms up.
                if lap:
                    times[name].append(clock() - started)
    return {name: median(values) for name, values in times.items()}


def race_rounds(
    contenders: Mapping[str, Callable[[], object]], rounds: int, timer: Callable[[], float] | None = None
) -> dict[str, float]:
    """As `race`, for work that changes from call to call: each contender gets as many calls, after one to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    timer = timer or clock
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            started = timer()
            _finish(work)
            times[name].append(timer() - started)
    return {name: median(values[1:]) for name, values in times.items()}


def _finish(work: Callable[[], object]) -> None:
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def megabytes(field: str, process: int | str = "self") -> float:
    """Linux's VmRSS (resident now) or VmHWM (its peak)."""
    return int(Path(f"/proc/{process}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:,.1f}" if seconds < 1 else f"{1000 * seconds:,.0f}"


def ratio(top: float | None, bottom: float) -> str:
    return "-" if top is None else f"{top / bottom:.1f}x"


def table(title: str, header: str, rows: Iterable[Iterable[object]]) -> None:
    print(f"\n{title}\n\n| {header} |\n|" + "---|" * (header.count("|") + 1), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def rank(lines: Iterable[Line]) -> None:
    """The worst ratio comes first."""
    rows = []
    for line in sorted(lines, key=lambda line: -line.ratio):
        amounts = [f"{ms(value)} ms" if line.unit == "s" else f"{value:,.0f} {line.unit}" for value in line[2:5:2]]
        target = "" if line.limit is None else f"{line.limit:.2f}, {'met' if line.ratio <= line.limit else 'MISSED'}"
        rows.append([line.work, line.input, amounts[0], line.peer, amounts[1], f"{line.ratio:.2f}", target])
    header = "Work | Input | Hedgerow | Peer or floor | Theirs | Ratio | Target"
    table("Hedgerow's cost over that of its peer or floor, worst first", header, rows)

"""Times Hedgerow beside its peers and floors, and prints Markdown tables. Run it on an idle machine."""

import argparse
import os
import platform
import sys
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

RANKED = ["training", "rules", "release", "startup", "tables", "commands", "python"]
"""The default. Their lines make one table."""
SECTIONS = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; the default is {' '.join(RANKED)}")
    parser.add_argument("--threads", type=int, default=1, help="for every contender")
    parser.add_argument("--device", default="cpu", help="for the rules and the rounds")
    parser.add_argument("--cpu-time", action="store_true", help="for the rules and the rounds, on a busy machine")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    # Set before NumPy and PyTorch load, and inherited by client processes.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(arguments.threads)
    os.environ["FLWR_LOG_LEVEL"] = "ERROR"
    import_module("hedgerow")
    import measuring

    if arguments.cpu_time:
        measuring.clock = time.process_time
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "flwr"))
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {arguments.threads} thread(s), {arguments.device}; {versions}"
    )
    lines: list[measuring.Line] = []
    try:
        for name in arguments.sections or RANKED:
            # A section yields lines to be ranked, or prints tables of its own, or does both.
            section = import_module(f"bench_{name}")
            for line in section.lines(arguments.device) if hasattr(section, "lines") else ():
                print(f"{line.work}, {line.input}: {line.ratio:.2f} of {line.peer}", file=sys.stderr, flush=True)
                lines.append(line)
            if hasattr(section, "main"):
                section.main(arguments.device)
    finally:
        if lines:
            measuring.rank(lines)


if __name__ == "__main__":
    main()

"""The commands that `startup` and `tables` leave out, on a small and a large input, each beside its floor."""

import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from bench_dashboard import make_run
from bench_pictures import save
from measuring import HEDGEROW, Line, cost_of

from hedgerow.tasks import MNIST, Digits

TORCH, TYPER = "import torch", "import typer, pydantic.main"
KEYS = "import typer, cryptography.x509"
PICTURES = "import glob, torch, PIL.Image\nfor path in glob.glob('{}/*/*'): PIL.Image.open(path).load()"
RECORDS = "import json, typer\nfor line in open('{}/metrics.jsonl'): json.loads(line)"
FLOORS = {TORCH: "importing PyTorch", TYPER: "importing Typer and Pydantic", KEYS: "importing Typer and cryptography"}
FLOORS |= {PICTURES.format(name): "decoding them, with PyTorch" for name in ("few", "many")}
FLOORS |= {RECORDS.format("long"): "parsing its records"}
DIGITS, LARGE = "run --rounds 20", "run --dataset mnist --clients 100 --rounds 20"
SERVED = "--clients 2 --attack none --rounds 20"
FORENSICS = ["scan {0} --trusted {0}.npz", "trace {0} {0}-wrong.npz --trusted {0}.npz"]
FORENSICS += ["repair {0} --trusted {0}.npz --suspect 0 --out {0}-repaired"]
# A command, its input, and its floor, which is Python code or another command. Some read what earlier ones wrote.
COMMANDS = [
    (DIGITS, "digits, 20 rounds", TORCH),
    (LARGE, "MNIST, 100 clients", f"{LARGE} --strategy mean --attack none"),
    (f"{DIGITS} --set compression=auto", "digits, `compression=auto`", DIGITS),
    (f"{LARGE} --set compression=auto", "MNIST, `compression=auto`", LARGE),
    (f"{DIGITS} --set wait_for=0.8", "digits, `wait_for=0.8`", DIGITS),
    (f"{LARGE} --set wait_for=0.8", "MNIST, `wait_for=0.8`", LARGE),
    (f"run {SERVED} --engine grpc", "two client processes", f"run {SERVED}"),
    ("audit --rounds 20 --budget 4 --jobs 1", "digits, a budget of 4", DIGITS),
    ("schema few --out few.json", "200 pictures", PICTURES.format("few")),
    ("schema many --out many.json", "10,000 pictures", PICTURES.format("many")),
    ("run --dataset ./few --rounds 2 --clients 4 --out pictures", "200 pictures", PICTURES.format("few")),
    ("run --dataset ./many --rounds 2 --clients 4", "10,000 pictures", PICTURES.format("many")),
    ("predict pictures few --out few.csv", "200 pictures", PICTURES.format("few")),
    ("predict pictures many --out many.csv", "10,000 pictures", PICTURES.format("many")),
    (f"{DIGITS} --set evidence=true --set keep_checkpoints=30 --out digits", "digits, keeping evidence", DIGITS),
    (f"{LARGE} --set evidence=true --out mnist", "MNIST, keeping evidence", LARGE),
    *(
        (command.format(name), name, run)
        for command in FORENSICS
        for name, run in (("digits", DIGITS), ("mnist", LARGE))
    ),
    ("rollback digits --to 10 --out back", "digits", TORCH),
    ("status long", "100,000 rounds", RECORDS.format("long")),
    ("log digits", "20 rounds", TYPER),
    ("log long", "100,000 rounds", RECORDS.format("long")),
    ("enroll four --clients 4", "4 clients", KEYS),
    ("enroll thousand --clients 1000", "1,000 clients", KEYS),
    ("request site", "one key", KEYS),
    ("budget", "this account", TYPER),
    ("data mnist", "already on disk", TORCH),
    ("data synthetic", "1,000 users", TORCH),
]


def make_inputs(folder: Path) -> None:
    samples = MNIST().load("test")
    for name, count in (("few", 200), ("many", 10_000)):
        save(samples, np.arange(count), folder / name)
    for name, (x, y) in (("digits", Digits().load("test")), ("mnist", samples)):
        np.savez(folder / f"{name}.npz", x=x[:200], y=y[:200])
        np.savez(folder / f"{name}-wrong.npz", x=x[200:210], y=(y[200:210] + 1) % 10)
    (folder / "long").mkdir()
    make_run(folder / "long", 20, 20, 100_000)


def seconds(command: str, folder: Path) -> float:
    """Once, since the commands are long and leave results behind."""
    shutil.rmtree(folder / "runs", ignore_errors=True)
    return cost_of([sys.executable, "-c", command] if command in FLOORS else [*HEDGEROW, *command.split()], folder)[0]


def site_lines(folder: Path, importing: float) -> Iterator[Line]:
    """A site's commands, against a server on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    server = f"server --address {address} --credentials one --clients 1 --attack none --strategy mean --rounds 20"
    seconds("enroll one --clients 1", folder)
    credential = next((folder / "one").glob("client*"))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*HEDGEROW, *server.split(), "--out", "served"], cwd=folder, **quiet) as process:
        try:
            for name in ("check", "client"):
                ours = seconds(f"{name} --server {address} --credential {credential}", folder)
                yield Line(f"`{name}`", "digits, 20 rounds", ours, FLOORS[TORCH], importing)
        finally:
            process.terminate()


def lines(device: str) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        make_inputs(folder := Path(scratch))
        timed = cache(partial(seconds, folder=folder))
        for command, given, floor in COMMANDS:
            theirs, name = timed(floor), FLOORS.get(floor, f"`{floor}`")
            yield Line(f"`{command.split()[0]}`", given, timed(command), name, theirs)
        yield from site_lines(folder, timed(TORCH))

"""Commands on small inputs, beside the imports that they cannot do without."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas
from measuring import HEDGEROW, Line, cost_of, race_commands

_DRAW = (
    "import matplotlib.figure as f\nfor kind in ['png', 'pdf'] * 3: f.Figure().subplots().figure.savefig('f.' + kind)"
)
FLOORS = {
    "importing PyTorch": [sys.executable, "-c", "import torch"],
    "importing Typer": [sys.executable, "-c", "import typer"],
    "importing Typer and Pydantic": [sys.executable, "-c", "import typer; from pydantic import BaseModel"],
    "importing PyTorch and pandas": [sys.executable, "-c", "import torch, pandas"],
    "importing PyTorch and ONNX": [sys.executable, "-c", "import torch, onnx"],
    "saving three empty figures": [sys.executable, "-c", _DRAW],
    "the same `run`": [*HEDGEROW, "run", "cell.toml", "--out", "new"],
}
# A command, its input, its floor and its target.
COMMANDS = [
    ("--help", "", "importing Typer", None),
    ("list", "", "importing PyTorch", 0.25),
    ("schema table.csv", "300 x 5", "importing PyTorch", 0.5),
    ("status run", "two rounds", "importing Typer and Pydantic", None),
    ("report run", "one run", "saving three empty figures", None),
    ("predict run table.csv", "300 x 5", "importing PyTorch and pandas", None),
    ("export run --force", "300 x 5", "importing PyTorch and ONNX", None),
    ("sweep cell.toml --out new", "one cell", "the same `run`", 1.3),
]


def lines(device: str, laps: int = 3) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, table = Path(scratch), pandas.DataFrame(np.random.default_rng(0).normal(size=(300, 5)).round(3))
        table.add_prefix("x").assign(label=table[0] > 0).to_csv(folder / "table.csv", index=False)
        (folder / "cell.toml").write_text('dataset = "digits"\nrounds = 5\nthreads = 1\n')
        cost_of([*HEDGEROW, "run", "--dataset", "table.csv", "--rounds", 2, "--out", "run"], folder)
        # The first listing after an installation imports every component, and is kept.
        cost_of([*HEDGEROW, "list"])
        commands = {command: [*HEDGEROW, *command.split()] for command, *_ in COMMANDS}
        costs = race_commands(
            FLOORS | commands, laps, folder, lambda: shutil.rmtree(folder / "new", ignore_errors=True)
        )
    for command, given, floor, limit in COMMANDS:
        yield Line(f"`{command.split()[0]}`", given, costs[command].seconds, floor, costs[floor].seconds, limit)

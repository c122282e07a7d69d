"""Each natural client's accuracy and loss, and LEAF's summaries of them."""

import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically, writing

CLIENTS = "clients"
PERCENTILES = (10, 25, 50, 75, 90)


def summarise(marks: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """`marks` has each client's right answers, summed loss and answers given."""
    summary = {}
    names, group = np.unique(groups, return_inverse=True)
    for column, metric in enumerate(("accuracy", "loss")):
        values = marks[:, column] / np.maximum(marks[:, 2], 1)
        if np.isfinite(values).all():
            summary[f"{metric}_by_device"] = float(values.mean())
            points = np.percentile(values, PERCENTILES).tolist()
            summary[f"{metric}_percentiles"] = dict(zip(map(str, PERCENTILES), points, strict=True))
            if any(names):
                means = np.bincount(group, marks[:, column]) / np.maximum(np.bincount(group, marks[:, 2]), 1)
                summary[f"{metric}_by_hierarchy"] = dict(zip(names.tolist(), means.tolist(), strict=True))
    return summary


def finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None


def write_table(run: Path, name: str, /, **columns: np.ndarray) -> None:
    np.savez_compressed(file := io.BytesIO(), **columns)  # pyright: ignore[reportArgumentType]
    with writing(run / CLIENTS):
        (run / CLIENTS).mkdir(exist_ok=True)
    write_atomically(run / CLIENTS / f"{name}.npz", file.getvalue())


def read_table(run: Path, name: str) -> dict[str, np.ndarray]:
    path = run / CLIENTS / f"{name}.npz"
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def evaluations(run: Path, last_round: int) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Each evaluated round, with the columns `accuracy` and `loss`."""
    return ((number, read_table(run, f"round-{number}")) for number in sorted(_scored(run)) if number <= last_round)


def discard_scores_after(run: Path, last_round: int) -> None:
    for number, path in _scored(run).items():
        if number > last_round:
            path.unlink()


def _scored(run: Path) -> dict[int, Path]:
    return {int(path.stem.removeprefix("round-")): path for path in (run / CLIENTS).glob("round-*.npz")}

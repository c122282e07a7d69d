"""Reading a run directory, finished or not. This needs no PyTorch."""

import json
import math
import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import safetensors

from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import FORMAT_VERSION, read_stored, require_version

CONFIG = "config.toml"
METRICS = "metrics.jsonl"
DATA = "data.json"
SCHEMA = "schema.json"
MODEL = "model.safetensors"
SUMMARY = "summary.json"
CHECKPOINT = "checkpoint.safetensors"
START = "start.safetensors"
COSTS = ("flops", "bytes_up", "bytes_down")
_SCORE = (int, float, type(None))
_IN_EVERY_SUMMARY = {"format_version": int, "rounds": int, "accuracy": _SCORE, "loss": _SCORE, "diverged": bool}


def require_run(directory: Path) -> Path:
    if not (directory / CONFIG).exists():
        raise InputError(f"{directory} is not a run: it has no {CONFIG}")
    return directory


def read_config(run: Path) -> Config:
    return Config.of(read_stored(run / CONFIG))


def read_summary(run: Path) -> dict[str, Any] | None:
    """None until the run has finished."""
    if not (run / SUMMARY).exists():
        return None
    summary = read_json(run / SUMMARY)
    require_version(summary.get("format_version", FORMAT_VERSION), run / SUMMARY)
    for key, kind in _IN_EVERY_SUMMARY.items():
        if not isinstance(summary.get(key, ...), kind):
            raise InputError(f"{run / SUMMARY} is damaged: it has no valid {key}")
    return summary


def read_notes(run: Path) -> dict[str, Any]:
    return read_json(run / DATA) if (run / DATA).exists() else {}


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """A record for each round. A last line that is still being written is left out."""
    if (run / METRICS).exists():
        with (run / METRICS).open("rb") as file:
            yield from (_parse(line, run / METRICS) for line in file if line.endswith(b"\n"))


def recent_metrics(run: Path, count: int, holding: str = "round") -> list[dict[str, Any]]:
    """The last records that have this key, oldest first, without reading those before them."""
    key = f'"{holding}":'.encode()
    records = (record for record in records_backwards(run, lambda line: key in line) if holding in record)
    return list(islice(records, count))[::-1]


def records_backwards(
    run: Path, wanted: Callable[[bytes], bool], most_bytes: float = math.inf
) -> Iterator[dict[str, Any]]:
    """Newest first. Only the lines that are `wanted` are parsed."""
    if (run / METRICS).exists():
        with (run / METRICS).open("rb") as file:
            for line in _lines_backwards(file):
                if line and wanted(line):
                    yield _parse(line, run / METRICS)
                if (most_bytes := most_bytes - len(line)) < 0:
                    return


def _lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    """A last line that is still being written is left out."""
    position, rest = file.seek(0, os.SEEK_END), None
    while position:
        length = min(position, 2**20)
        position = file.seek(position - length)
        lines = (file.read(length) + (rest or b"")).split(b"\n")
        if rest is None:
            lines.pop()
        if lines:
            rest = lines[0]
            yield from reversed(lines[1:])
    yield rest or b""


def checkpoint_round(run: Path) -> int | None:
    """The round that a resume would follow; None if there is no readable checkpoint."""
    try:
        with safetensors.safe_open(run / CHECKPOINT, "numpy") as file:
            return int(json.loads(file.metadata()["notes"])["progress"]["rounds"])
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, TypeError):
        return None


def read_json(path: Path) -> dict[str, Any]:
    return _parse(path.read_bytes(), path)


def _parse(text: bytes, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error

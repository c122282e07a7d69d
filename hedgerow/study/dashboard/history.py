"""A run's scores over all its rounds, read once and then followed as the record grows."""

import math
from array import array
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from hedgerow.common.errors import InputError
from hedgerow.runs.records import METRICS, records_backwards

MOST_POINTS = 400
_MOST_SEARCHED_BYTES = 32 * 2**20


class _Scores(BaseModel):
    """Parsing into this skips the rest of a record, which with thousands of clients is nearly all of it."""

    round: int
    accuracy: float | None = None
    accuracy_worst: float | None = None
    loss: float | None = None
    train_loss: float | None = None


class History:
    def __init__(self, run: Path) -> None:
        self.path = run / METRICS
        self._forget()

    def _forget(self) -> None:
        self._values, self._position, self._last_line = array("d"), 0, b""

    def catch_up(self) -> None:
        if not self.path.exists():
            return self._forget()
        with self.path.open("rb") as file:
            file.seek(self._position - len(self._last_line))
            # A rollback or a resume has cut the record, which may have grown again since.
            if file.read(len(self._last_line)) != self._last_line:
                self._forget()
                file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                try:
                    scores = vars(_Scores.model_validate_json(line)).values()
                except ValidationError as error:
                    raise InputError(f"{self.path} is damaged after byte {self._position}") from error
                self._values.extend([math.nan if value is None else value for value in scores])
                self._position, self._last_line = self._position + len(line), line

    def points(self, key: str) -> np.ndarray:
        """Rows of a round and its value."""
        keys = list(_Scores.model_fields)
        points = np.frombuffer(self._values).reshape(-1, len(keys))[:, [0, keys.index(key)]]
        return points[np.isfinite(points[:, 1])]


def thinned(points: np.ndarray) -> np.ndarray:
    """The lowest and the highest of each stretch, so that one bad round among 100,000 still shows."""
    if len(points) <= MOST_POINTS:
        return points
    kept = {0, len(points) - 1}
    for rows in np.array_split(np.arange(len(points)), MOST_POINTS // 2 - 1):
        kept |= {int(rows[points[rows, 1].argmin()]), int(rows[points[rows, 1].argmax()])}
    return points[sorted(kept)]


def rounds_of_client(run: Path, client: int, count: int) -> list[dict[str, Any]]:
    """Its last rounds, oldest first. The search goes back only so far, so that it stays quick in any run."""
    key, number = str(client), str(client).encode()

    def may_hold(line: bytes) -> bool:
        _, sampled, rest = line.partition(b'"clients":[')
        return not sampled or b"," + number + b"," in b"," + rest.partition(b"]")[0] + b"," or b'"cosines"' in line

    def own(record: dict[str, Any]) -> dict[str, Any] | None:
        if client not in (clients := record.get("clients", range(len(record["trust"])))):
            return None
        remark = record["dropped"].get(key) or record.get("doubts", {}).get(key)
        trust = None if record["skipped"] else record["trust"][clients.index(client)] * len(clients)
        found = {"round": record["round"], "trust": trust, "length": record.get("lengths", {}).get(key)}
        return record.get("site_scores", {}).get(key, {}) | found | {"remark": remark}

    return list(islice(filter(None, map(own, records_backwards(run, may_hold, _MOST_SEARCHED_BYTES))), count))[::-1]

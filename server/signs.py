"""What in a run's records deserves an operator's attention. Nothing here changes the model or a client's weight."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from hedgerow.aggregation.updates import Updates
from hedgerow.numerics.geometry import row_norms
from hedgerow.runs.event_log import Event
from hedgerow.runs.site_status import ABSENT, LATE
from hedgerow.runs.standing import CLEARED, DOUBTED, SCORE_FELL, SCORE_RECOVERED, Standing
from hedgerow.server import stragglers

Record = dict[str, Any]

# A refusal's own reason may quote the client, and these sentences go to the webhook.
REFUSED = "its replies keep being refused; `hedgerow status` says why"
JUMPED = "its updates have suddenly become much longer; check whether its labels or its data have changed"
IGNORED = "the rule keeps giving it under half of the usual weight"
# A sign counts once it is seen in so many of so many of the client's last rounds.
_PATIENCE = {IGNORED: (8, 10), JUMPED: (3, 3)}
_USUAL_PATIENCE = (3, 5)
CLEARED_AFTER = 20
# A jump passes these multiples of the client's usual length, of its longest of late, and of the round's median.
_OVER_USUAL, _OVER_LONGEST, _OVER_OTHERS = 2.0, 1.25, 1.5
_USUAL_OVER, _USUAL_FROM = 10, 3
# One evaluation may fall by the first of these, and the median of three by the second: points, or a share of the loss.
_FALLS = {"accuracy": (0.10, 0.05), "loss": (1.0, 0.5)}


def relative_lengths(updates: Updates, trained: int) -> dict[int, float]:
    """Each update's length as a multiple of the round's median, which says nothing of fewer than three."""
    usable = updates.finite()
    lengths = row_norms(usable.matrix[:, :trained]) if len(usable.ids) > 2 else np.zeros(1)
    if not (usual := np.median(lengths)):
        return {}
    return dict(zip(usable.ids, (lengths / usual).clip(max=1e6).round(2).tolist(), strict=True))


@dataclass
class _Conduct:
    signs: deque[str | None] = field(default_factory=lambda: deque(maxlen=CLEARED_AFTER))
    lengths: deque[float] = field(default_factory=lambda: deque(maxlen=_USUAL_OVER))
    """From rounds without a jump, so that a lasting jump does not become the usual."""

    @property
    def length_limit(self) -> float | None:
        if len(self.lengths) < _USUAL_FROM:
            return None
        return round(max(_OVER_USUAL * median(self.lengths), _OVER_LONGEST * max(self.lengths), _OVER_OTHERS), 2)

    @property
    def is_suspect(self) -> bool:
        times, rounds = _PATIENCE.get(self.signs[-1] or "", _USUAL_PATIENCE)
        recent = list(self.signs)[-rounds:]
        return sum(map(bool, recent)) >= times


class DoubtWatch:
    """A client is doubted once the signs persist, and cleared after many rounds without one.

    A rule weighs a client by its whole history, so it is slow to doubt one that turns late. The jump in length is not.
    """

    def __init__(self, standing: Standing) -> None:
        self.standing, self._conduct = standing, defaultdict[int, _Conduct](_Conduct)

    def events(self, record: Record) -> Iterator[Event]:
        for client, sign in self._signs(record):
            if not (sign or client in self._conduct or client in self.standing.doubted):
                continue
            (conduct := self._conduct[client]).signs.append(sign)
            about = {"client": client, "round": record["round"]}
            if client not in self.standing.doubted:
                if sign and conduct.is_suspect:
                    yield about | {"event": DOUBTED, "reason": sign, "length_limit": conduct.length_limit}
            elif len(conduct.signs) == CLEARED_AFTER and not any(conduct.signs):
                yield about | {"event": CLEARED}

    def _signs(self, record: Record) -> Iterator[tuple[int, str | None]]:
        """For each client of whom the round says something."""
        # The keys of a record that was read back are text.
        dropped, doubts, lengths, awaited, arrivals = (
            {int(client): value for client, value in record.get(key, {}).items()}
            for key in ("dropped", "doubts", "lengths", "awaited", "arrivals")
        )
        trust, stale = record["trust"], awaited.keys() - arrivals.keys()
        least = median(trust) / 2 if trust else 0
        for client, share in zip(record.get("clients", range(len(trust))), trust, strict=True):
            if client in dropped:
                if dropped[client] not in (ABSENT, LATE, stragglers.REASON):
                    yield client, REFUSED
            elif not record["skipped"] and client not in stale:
                jumped = client in lengths and self._jumped(client, lengths[client])
                yield client, doubts.get(client) or (JUMPED if jumped else IGNORED if share < least else None)

    def _jumped(self, client: int, length: float) -> bool:
        conduct = self._conduct[client]
        # The log keeps a doubted client's limit, which a restart would otherwise learn from its bad rounds.
        limit = self.standing.doubted.get(client, {}).get("length_limit") or conduct.length_limit
        if not (jumped := limit is not None and length > limit):
            conduct.lengths.append(length)
        return jumped


class ScoreWatch:
    """The score is the accuracy, or the loss if there is none. Its best is a median of three, which luck cannot set."""

    def __init__(self, standing: Standing) -> None:
        self.standing, self._best = standing, -math.inf
        self._recent = deque[float](maxlen=3)

    def events(self, record: Record) -> Iterator[Event]:
        metric, sign = ("loss", -1) if record.get("accuracy") is None else ("accuracy", 1)
        if record.get(metric) is None:
            return
        self._recent.append(score := sign * record[metric])
        steady, fell = sorted(self._recent)[(len(self._recent) - 1) // 2], self.standing.score_fell
        best = sign * fell["best"] if fell else self._best
        if metric == "loss":
            sudden, lasting = (fall * abs(best) for fall in _FALLS[metric])
        else:
            # A score on few rows wanders, so a fall must also pass two standard errors.
            chance = 2 * math.sqrt(max(steady * (1 - steady), 0) / (record.get("scored_rows") or math.inf))
            sudden, lasting = (max(fall, chance) for fall in _FALLS[metric])
        self._best = max(best, steady)
        about = {"round": record["round"], "metric": metric, "value": float(f"{record[metric]:.4g}")}
        if fell and min(score, steady) >= best - lasting / 2:
            yield about | {"event": SCORE_RECOVERED}
        elif not fell and (score < best - sudden or max(score, steady) < best - lasting):
            yield about | {"event": SCORE_FELL, "best": float(f"{sign * best:.4g}")}

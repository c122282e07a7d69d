"""Writing the heartbeat from a thread of its own, so that it goes on while the loop waits or works."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hedgerow.common.errors import HedgerowError, excerpt
from hedgerow.experiment.config import Config
from hedgerow.runs.heartbeat import Heartbeat, Presence
from hedgerow.server.statistics import RunStatistics
from hedgerow.server.stopping import Stopped

_INTERVAL = 1.0
_PACED_OVER = 60


class Pulse:
    def __init__(
        self, run: Path, config: Config, statistics: RunStatistics, on_beat: Callable[[Presence], None]
    ) -> None:
        self.run, self.config, self.statistics, self.on_beat = run, config, statistics, on_beat
        self.presence: Callable[[], Presence | None] = lambda: None
        self._first_round = statistics.rounds
        self._progress: deque[tuple[int, float]] = deque(maxlen=_PACED_OVER)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> "Pulse":
        self._beat()
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        self._ended.set()
        self._thread.join()
        if isinstance(error, Stopped):
            self._beat(f"stopped by {error}")
        else:
            self._beat(excerpt(error if isinstance(error, HedgerowError) else repr(error), 500) if kind else "finished")

    def _keep_beating(self) -> None:
        while not self._ended.wait(_INTERVAL):
            self._beat()

    def _beat(self, ending: str | None = None) -> None:
        beat = Heartbeat(
            time=time.time(),
            round=self.statistics.rounds,
            rounds=self.config.rounds,
            clients=self.config.clients,
            seconds_per_round=self._pace(),
            presence=self.presence(),
            ending=ending,
        )
        if beat.presence and not ending:
            self.on_beat(beat.presence)
        # The run's own next write reports a full disk.
        with suppress(HedgerowError):
            beat.write(self.run)

    def _pace(self) -> float | None:
        progress, number = self._progress, self.statistics.rounds
        if number > (progress[-1][0] if progress else self._first_round):
            progress.append((number, time.monotonic()))
        if len(progress) < 2:
            return None
        return (progress[-1][1] - progress[0][1]) / (progress[-1][0] - progress[0][0])

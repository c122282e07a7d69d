import logging
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hedgerow.common.errors import InputError
from hedgerow.experiment.plan import Plan
from hedgerow.runs.run_directory import RunDirectory
from hedgerow.runs.site_status import SITE_STATES
from hedgerow.runs.status import LIVE, read_status

from .observer import OBSERVERS, Observer

log = logging.getLogger(__name__)

_OF_THE_RUN = {
    "round": "Rounds played",
    "rounds": "Rounds planned",
    "seconds_per_round": "The recent pace",
    "seconds_left": "The estimated time to the end",
}
_TROUBLES = {
    "quorum_lost": "1 while too few clients answer for a round",
    "score_fell": "1 while the score is well below its best",
}
_OF_A_SITE = {
    "trust": "What the rule gave it in the last round; 1 is an equal share",
    "reply_seconds": "How long its last update took",
}


@OBSERVERS.register("prometheus")
class Prometheus(Observer):
    """Serves what `hedgerow status` shows, for Prometheus to scrape. It has no authentication."""

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 9464

    def __post_init__(self) -> None:
        super().__post_init__()
        if find_spec("prometheus_client") is None:
            raise InputError("prometheus-client is not installed; install Hedgerow with its `prometheus` extra")

    def open(self, plan: Plan, directory: RunDirectory) -> None:
        from prometheus_client import CollectorRegistry, start_http_server

        collector: Any = _Collector(directory.path, ("accuracy", "loss", *plan.config.metrics))
        (registry := CollectorRegistry()).register(collector)
        try:
            self._server, _ = start_http_server(self.port, self.host, registry)
        except (OSError, UnicodeError) as error:
            raise InputError(f"prometheus cannot listen on {self.host}:{self.port}: {error}") from error
        log.info("metrics are at http://%s:%d/metrics", self.host, self.port)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Collector:
    """Reads the run directory when it is scraped, so that rounds pay nothing."""

    def __init__(self, run: Path, scores: tuple[str, ...]) -> None:
        self.run, self.scores = run, scores

    def collect(self) -> Iterator[Any]:
        status = read_status(self.run)
        sites = {str(site["id"]): site for site in status["sites"]}
        for key, meaning in _OF_THE_RUN.items():
            yield _gauge(key, meaning, [], {(): status[key]})
        for key, meaning in _TROUBLES.items():
            yield _gauge(key, meaning, [], {(): bool(status[key])})
        ends = {(holder,): end for holder, end in status["expiring"].items()}
        yield _gauge("credential_end_timestamp_seconds", "When a credential ends, if that is near", ["holder"], ends)
        doubted = {(name,): site["doubted_since"] is not None for name, site in sites.items()}
        yield _gauge("site_doubted", "1 while the log has the site in doubt", ["site"], doubted)
        yield _gauge("state", "1 for the run's state", ["state"], {(s,): status["state"] == s for s in LIVE})
        keys = [f"{score}{view}" for score in self.scores for view in ("", "_pooled", "_median", "_worst")]
        yield _gauge("score", "The last evaluation", ["metric"], {(key,): status.get(key) for key in keys})
        states = {(name, state): site["state"] == state for name, site in sites.items() for state in SITE_STATES}
        yield _gauge("site_state", "1 for the site's state", ["site", "state"], states)
        for key, meaning in _OF_A_SITE.items():
            yield _gauge(f"site_{key}", meaning, ["site"], {(name,): site[key] for name, site in sites.items()})
        own = {(name, key): site.get(key) for name, site in sites.items() for key in self.scores}
        yield _gauge("site_score", "The site's own last evaluation", ["site", "metric"], own)


def _gauge(name: str, meaning: str, labels: list[str], values: dict[Any, Any]) -> Any:
    from prometheus_client.core import GaugeMetricFamily

    gauge = GaugeMetricFamily(f"hedgerow_{name}", meaning, labels=labels)
    for place, value in values.items():
        if value is not None:
            gauge.add_metric(place, float(value))
    return gauge

"""The runs in a run or sweep directory, arranged for comparison."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config
from hedgerow.experiment.participation import attackers_of
from hedgerow.runs.provenance import Stage, attack_as_run, read_stages
from hedgerow.runs.records import CONFIG, COSTS, read_config, read_metrics, read_summary, recent_metrics
from hedgerow.study.sweep.changes import digests_of, source_of
from hedgerow.study.sweep.grid import Sweep
from hedgerow.study.sweep.manifest import CANNOT_HOLD, MANIFEST, cell_path, last_line, read_failure, read_manifest
from hedgerow.study.sweep.own_settings import without_parameters

from .detection import Detection, detection_of
from .published import PublishedCell, published

K = TypeVar("K", bound=Hashable)
Name = Callable[[str], str]

FAILED = "failed: "
_WITH = " with "
_TRUST_SIDE = 200


@dataclass(frozen=True)
class Names:
    """What a report calls each spec: its label, or else the spec itself."""

    labels: Mapping[str, str]

    def __call__(self, spec: str) -> str:
        if spec not in self.labels and _WITH in spec:
            return _WITH.join(map(self, spec.split(_WITH)))
        bare = without_parameters(spec)
        if spec not in self.labels and bare in self.labels:
            return f"{self.labels[bare]} ({spec.removeprefix(bare + ':')})"
        return self.labels.get(spec, spec)


@dataclass
class Result:
    path: Path
    config: Config
    state: str
    summary: dict[str, Any]
    """Empty until the run has finished."""
    curve: np.ndarray
    """Rows of round, accuracy in percent, and loss."""
    trust: np.ndarray
    """(clients, spans of rounds), in equal shares: 1 is what the Mean gives."""
    rounds_done: int
    cosines: dict[str, Any] | None
    published: PublishedCell | None
    scores: dict[str, Any]
    """The last record that scored natural clients one by one."""
    costs: dict[str, int]
    series: dict[str, np.ndarray]
    """For natural clients, rows that start with the round; those of `costs` start with the accuracy.

    For any run that counted them from the start, `bytes` has the total so far at each point of the curve.
    """
    stages: list[Stage] = field(default_factory=list)
    tuned: tuple[str, ...] = ()
    """The settings in which this run is one candidate among others."""
    withheld: bool = False
    """Its test scores have been taken out, because it was not chosen."""
    versions: dict[str, str] = field(default_factory=dict)
    """By setting, its value and a mark for the content, where the file changed between the sweep's runs."""

    @property
    def row(self) -> str:
        """The rule, with any stages that go before it."""
        return self._described(())

    @property
    def defence(self) -> str:
        """The same, less any parameters that are tuned."""
        return self._described(self.tuned)

    def _described(self, bare: Collection[str]) -> str:
        specs = {"strategy": self.config.strategy, "stages": self.config.stages}
        return _WITH.join(without_parameters(spec) if key in bare else spec for key, spec in specs.items() if spec)

    def settings(self, keys: Iterable[str]) -> tuple[Any, ...]:
        """As far as they tell experiments apart. A tuned value does not: it is an outcome."""
        own = self.versions | dict.fromkeys(self.tuned, "tuned") | {"strategy": self.defence}
        return tuple(own[key] if key in own else getattr(self.config, key) for key in keys)

    @cached_property
    def detection(self) -> Detection | None:
        try:
            return detection_of(read_metrics(self.path)) if self.attackers else None
        except (InputError, KeyError, TypeError, ValueError):  # One damaged cell does not stop the report.
            return None

    @property
    def percent(self) -> float | None:
        return None if self.summary.get("accuracy") is None else 100 * self.summary["accuracy"]

    @property
    def diverged(self) -> bool:
        return bool(self.summary.get("diverged"))

    @property
    def attackers(self) -> int:
        return 0 if self.config.attack == "none" else self.config.byzantine


def read_results(directory: Path, *, curves: bool = True) -> tuple[Sweep, list[Result]]:
    """Without `curves` only each run's last round is read, which is much faster."""
    if (directory / MANIFEST).exists():
        sweep = read_manifest(directory)
        results = [_read_cell(directory, name, config, curves) for name, config in sweep.cells.items()]
        _mark_versions(results)
        return sweep, results
    if not (directory / CONFIG).exists():
        raise InputError(f"{directory} is not a run or a sweep: it has no {CONFIG} and no {MANIFEST}")
    config = read_config(directory)
    return Sweep(directory.resolve().name, ["loss"], {}), [_read(directory, config, None, curves)]


def _mark_versions(results: Iterable[Result]) -> None:
    """So that runs on different data never share a table."""
    sources: dict[tuple[object, ...], list[tuple[Result, str, str]]] = {}
    for result in results:
        for setting, digest in digests_of(result.path).items():
            sources.setdefault(source_of(result.config, setting), []).append((result, setting, digest))
    for uses in (uses for uses in sources.values() if len({digest for _, _, digest in uses}) > 1):
        for result, setting, digest in uses:
            result.versions[setting] = f"{getattr(result.config, setting)} (version {digest[:6]})"


def _read_cell(directory: Path, name: str, config: Config, curves: bool) -> Result:
    try:
        return _read(cell_path(directory, name), config, read_failure(directory, name), curves)
    except Exception as error:  # Whatever has become of one cell's files, the others are still reported.
        cause = error if isinstance(error, InputError) else f"its records are damaged: {error!r}"
        curve, trust = np.empty((0, 3)), np.empty((0, 0))
        return Result(
            cell_path(directory, name), config, f"{FAILED}{cause}", {}, curve, trust, 0, None, None, {}, {}, {}
        )


def _read(run: Path, config: Config, failure: str | None, curves: bool) -> Result:
    summary, cosines, rounds = read_summary(run) or {}, None, 0
    # Only the run itself has counted its users, and checked that there are enough clients for its attackers.
    trust = _Trust(read_config(run) if (run / CONFIG).exists() else config.model_copy(update={"byzantine": 0}))
    curve, scores, costs = [], {}, {}
    series: dict[str, list[Any]] = {key: [] for key in ("train_loss", "duality_gap", "percentiles", "costs", "bytes")}
    for record in read_metrics(run) if curves else recent_metrics(run, 1):
        rounds, cosines = record["round"], record.get("cosines", cosines)
        trust.add(record)
        if costs or rounds == 1 or not curves:
            costs = {key: costs.get(key, 0) + sum(record[key]) for key in COSTS if key in record}
        for key in ("train_loss", "duality_gap") if config.natural else ():
            series[key] += [(rounds, record[key])] if record.get(key) is not None else []
        if record.get("accuracy") is not None or record.get("loss") is not None:
            percent = np.nan if record["accuracy"] is None else 100 * record["accuracy"]
            curve.append((rounds, percent, np.inf if record["loss"] is None else record["loss"]))
            series["bytes"] += [costs["bytes_up"] + costs["bytes_down"]] if costs else []
            scores = record if record.keys() & {"accuracy_by_device", "loss_by_device"} else scores
        if "accuracy_percentiles" in record:
            series["percentiles"].append((rounds, *record["accuracy_percentiles"].values()))
            series["costs"].append((record["accuracy"], *costs.values()))
    if summary and config.evaluate_on == "both" and not {"validation_accuracy", "validation_loss"} <= summary.keys():
        raise InputError("its summary has lost its validation scores")
    if summary:
        state = f"diverged by round {rounds}" if summary["diverged"] else "finished"
    elif failure:
        state = FAILED * (not failure.startswith(CANNOT_HOLD)) + last_line(failure)
    else:
        state = f"at round {rounds}" if rounds else "not run"
    config = config.model_copy(update={"attack": attack_as_run(run, config.attack)})
    return Result(
        *(run, config, state, summary, np.array(curve).reshape(-1, 3), trust.shares(), rounds, cosines),
        *(published(config), scores, costs, {key: np.array(rows, float) for key, rows in series.items()}),
        stages=read_stages(run),
    )


class _Trust:
    """Each client's mean trust in each span of rounds, attackers first."""

    def __init__(self, config: Config) -> None:
        attackers = attackers_of(config)
        order = chain(sorted(attackers), (client for client in range(config.clients) if client not in attackers))
        self.rows = {client: row for row, client in enumerate(islice(order, min(config.clients, _TRUST_SIDE)))}
        self.rounds = config.rounds
        self.totals, self.counts = np.zeros((2, len(self.rows), min(config.rounds, _TRUST_SIDE)))

    def add(self, record: dict[str, Any]) -> None:
        span, trust = (record["round"] - 1) * self.totals.shape[1] // self.rounds, record["trust"]
        clients = record.get("clients", range(len(trust)))
        shown = {self.rows[client]: share for client, share in zip(clients, trust, strict=True) if client in self.rows}
        self.totals[list(shown), span] += np.array(list(shown.values())) * len(trust)
        self.counts[list(shown), span] += 1

    def shares(self) -> np.ndarray:
        return np.divide(self.totals, self.counts, out=np.full_like(self.totals, np.nan), where=self.counts > 0)


def group(results: Iterable[Result], key: Callable[[Result], K]) -> dict[K, list[Result]]:
    groups: dict[K, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def by(results: Iterable[Result], setting: str) -> dict[Any, list[Result]]:
    """A rule with stages is not the rule without them, so `strategy` goes by both."""
    return group(results, lambda result: result.row if setting == "strategy" else getattr(result.config, setting))


def varies(results: Iterable[Result], setting: str) -> bool:
    return len({getattr(result.config, setting) for result in results}) > 1

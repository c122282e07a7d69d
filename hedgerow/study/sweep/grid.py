"""A sweep file, and the cells that it describes."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hedgerow.common.errors import InputError, UnknownNameError, excerpt, unknown
from hedgerow.experiment.config import LISTS, OPERATIONAL, Config
from hedgerow.experiment.migrations import earlier_defaults, respelt
from hedgerow.experiment.recommended import NAME, TODAY, renamed, resolved
from hedgerow.experiment.sources import normalise_keys, parse_assignments, read_source

from .own_settings import TUNABLE
from .shards import WHOLE, Shard

SWEEP_PRESETS = Path(__file__).parent / "presets"
MAX_CELLS = 100_000
FIGURES = ("partition", "attackers", "batch-size", "loss", "ranking", "bytes")
_OWN_KEYS = ("title", "figures", "tune", "labels", "grid")

Source = str | Mapping[str, Any]
"""A file, a preset, or the table that a file would hold."""


class InvalidCell(NamedTuple):
    settings: str
    """Its place on each axis, as text."""
    reason: str


@dataclass(frozen=True)
class Sweep:
    title: str
    figures: list[str]
    """Figures for the report, beyond those that every sweep gets."""
    cells: dict[str, Config]
    """By directory name."""
    invalid: list[InvalidCell] = field(default_factory=list)
    """The cells whose settings are refused, which therefore have no directory."""
    tune: list[str] = field(default_factory=list)
    """The axes whose values are chosen for each defence on validation samples, and not compared."""
    labels: dict[str, str] = field(default_factory=dict)
    """The names that a paper gives to specs."""
    axes: list[str] = field(default_factory=list)
    """The keys that were given a list of values."""
    presets: dict[str, str] = field(default_factory=dict)
    """By cell, where `preset` is an axis. The settings themselves do not say where they came from."""
    shard: Shard = WHOLE
    overrides: Mapping[str, Any] = field(default_factory=dict)
    described: frozenset[str] | None = None
    """Every cell that the file gives, unfiltered and under any command that has run in the folder. None has no file."""

    def describes(self, name: str) -> bool:
        return self.described is None or name in self.described

    @property
    def own_cells(self) -> dict[str, Config]:
        """Those of this process's shard."""
        share = self.shard.share(self.cells)
        return {name: config for name, config in self.cells.items() if name in share}


class _Cell(NamedTuple):
    config: Config
    problem: InvalidCell | None
    preset: str
    given: Mapping[str, Any]


def cell_name(config: Config) -> str:
    """Readable, and different whenever the experiment is, so that changed settings never reuse a result."""
    identity = config.model_dump(mode="json", exclude=set(OPERATIONAL))
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
    words = (config.dataset, config.algorithm, config.partition, config.strategy, config.stages, config.attack)
    return "_".join(re.sub(r"[^a-z0-9.]+", "-", word)[:32] for word in words if word) + f"_{digest}"


@dataclass(frozen=True)
class History:
    """What a sweep's folder remembers, and so how its file is read."""

    recommended: str = TODAY
    """The rule that had this name when the sweep began."""
    predates: bool = False
    """Whether Hedgerow 0.1.0 or 0.2.0 began it."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The name under which each cell is stored, by the one that it would get today."""
    overrides: Sequence[Mapping[str, Any]] = ()
    """Those of the commands that have run in it."""

    def name_of(self, config: Config) -> str:
        return self.names.get(name := cell_name(config), name)

    def as_meant(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        settings = resolved(settings, self.recommended)
        return respelt(settings) if self.predates else settings


NEW = History()


def as_cell(config: Config) -> Config:
    """Cells are many, so each has one thread and keeps no earlier checkpoints unless it asks for more."""
    return config.model_copy(update={"threads": config.threads or 1, "keep_checkpoints": config.keep_checkpoints or 0})


def read_sweep(
    source: Source, overrides: Mapping[str, Any] | None = None, filters: Sequence[str] = (), history: History = NEW
) -> Sweep:
    """A list in `overrides` adds or replaces an axis. `filters` are KEY=VALUE: any value of a key, and every key."""
    overrides = dict(overrides or {})
    sweep = _read(source, overrides, filters, history)
    described = set(sweep.described or ())
    lasting = {key: value for key, value in overrides.items() if key not in OPERATIONAL}
    for earlier in (earlier for earlier in history.overrides if earlier != lasting):
        # The file may have changed so that they no longer suit it.
        with suppress(InputError):
            described.update(_read(source, earlier, (), history).cells)
    return replace(sweep, overrides=lasting, described=frozenset(described))


def _read(source: Source, overrides: Mapping[str, Any], filters: Sequence[str], history: History) -> Sweep:
    table = read_source(source, SWEEP_PRESETS) if isinstance(source, str) else dict(source)
    source, overrides = source if isinstance(source, str) else "this sweep", dict(overrides)
    table |= {key: overrides.pop(key) for key in _OWN_KEYS if key in overrides}
    tune, labels = _tuned_keys(table.pop("tune", [])), _labels(table.pop("labels", {}))
    labels = {renamed(spec, NAME, history.recommended): label for spec, label in labels.items()}
    table = ({"evaluate_on": "both"} if tune else {}) | table
    title, figures = str(table.pop("title", Path(source).stem)), _as_list(table.pop("figures", []))
    for figure in figures:
        if figure not in FIGURES:
            raise unknown("figure", str(figure), FIGURES)
    grids = _as_list(table.pop("grid", {}))
    if not all(isinstance(grid, dict) for grid in grids):
        raise InputError(f"{source}: grid must be a table, written [grid] or [[grid]]")
    # Before the table is copied into every grid.
    for key in sorted(table.keys() - Config.model_fields.keys() - {"preset"}):
        Config.of({key: table[key]})
    grids = [table | normalise_keys(grid.items()) | overrides for grid in grids]
    axes = [_axes(grid) for grid in grids]
    listed = [key for grid, own in zip(grids, axes, strict=True) for key in own if own[key] is grid[key]]
    if (count := sum(math.prod(map(len, grid.values())) for grid in axes)) > MAX_CELLS:
        counted = f"{count:,}" if count < 10**18 else "too many"
        raise InputError(f"{source} has {counted} cells, and the limit is {MAX_CELLS:,}")
    cells = [_cell(grid, values, history) for grid in axes for values in itertools.product(*grid.values())]
    if not cells:
        raise InputError(f"{source} has no cells")
    if tune:
        _check_tuning(tune, [cell.config for cell in cells])
    cells = _with_the_attacked_f(cells)
    names = {id(cell): history.name_of(cell.config) for cell in cells if not cell.problem}
    cells = _filtered(cells, filters, history)
    invalid = [cell.problem for cell in cells if cell.problem]
    if len(invalid) == len(cells):
        raise InputError(invalid[0].reason)
    valid = {names[id(cell)]: cell for cell in cells if not cell.problem}
    presets = {name: cell.preset for name, cell in valid.items() if "preset" in listed}
    configs = {name: cell.config for name, cell in valid.items()}
    sweep = Sweep(title, figures, configs, list(dict.fromkeys(invalid)), tune, labels, listed, presets)
    return replace(sweep, described=frozenset(names.values()))


def _with_the_attacked_f(cells: list[_Cell]) -> list[_Cell]:
    """Unattacked cells keep the f of the attacked ones, since a rule that expects no attacker may have no cost."""
    counts = {cell.config.byzantine for cell in cells if not cell.problem and cell.config.attack != "none"} - {0}

    def kept(cell: _Cell) -> _Cell:
        if cell.problem or "same_f" in cell.given:
            return cell
        config = cell.config
        count = min(counts) if len(counts) == 1 and "byzantine" not in cell.given else config.byzantine
        if config.attack == "none" and 0 < config.clients <= count:
            return cell
        update = {"same_f": True} | ({"byzantine": count} if config.attack == "none" else {})
        return cell._replace(config=config.model_copy(update=update))

    return [kept(cell) for cell in cells] if counts else cells


def _tuned_keys(names: Any) -> list[str]:
    if not all(isinstance(name, str) for name in _as_list(names)):
        raise InputError('tune is a list of the axes to choose from, as in tune = ["learning_rate"]')
    keys = list(normalise_keys(dict.fromkeys(_as_list(names)).items()))
    for key in (key for key in keys if key not in TUNABLE):
        if key in Config.model_fields:
            raise InputError(f"{key} cannot be tuned, since it must be the same for every defence in a table")
        raise unknown("setting to tune", key, TUNABLE)
    return keys


def _check_tuning(keys: Sequence[str], configs: Sequence[Config]) -> None:
    for key in keys:
        if len({repr(getattr(config, key)) for config in configs}) < 2:
            raise InputError(f"tune names {key}, which has only one value; give it a list of values to choose from")
    if any(config.evaluate_on != "both" for config in configs):
        raise InputError("tune chooses on validation samples and reports on test samples; unset evaluate_on")


def _labels(table: Any) -> dict[str, str]:
    if not isinstance(table, dict) or not all(isinstance(label, str) for label in table.values()):
        raise InputError('[labels] gives specs their names in a paper, as in "ipm:epsilon=100" = "IPM"')
    return {spec.strip().lower(): label for spec, label in table.items()}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _axes(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    axes = {key: _as_list(value) for key, value in settings.items()}
    # These settings are themselves lists, so only a list of lists is an axis.
    for key in axes.keys() & set(LISTS):
        if not any(isinstance(value, list) for value in axes[key]):
            axes[key] = [settings[key]]
    for key in (key for key, values in axes.items() if not values):
        raise InputError(f"{key} has no values to sweep over")
    return axes


def _cell(axes: Mapping[str, list[Any]], values: Sequence[Any], history: History) -> _Cell:
    """A misspelt name stops the whole sweep, but a value that is refused ends its own cell alone."""
    settings = dict(zip(axes, values, strict=True))
    place = ", ".join(f"{key}={excerpt(value, 60)}" for key, value in settings.items() if len(axes[key]) > 1)
    preset = str(settings.pop("preset", ""))
    settings = history.as_meant((read_source(preset) if preset else {}) | settings)
    settings = earlier_defaults(settings) | settings if history.predates else settings
    try:
        return _Cell(Config.of(settings), None, preset, settings)
    except UnknownNameError:
        raise
    except InputError as error:
        # Unchecked, and only for the filters to read.
        return _Cell(Config.model_construct(**settings), InvalidCell(place, str(error)), preset, settings)


def _filtered(cells: list[_Cell], filters: Iterable[str], history: History) -> list[_Cell]:
    wanted: dict[str, set[str]] = {}
    for assignment in filters:
        ((key, value),) = resolved(parse_assignments([assignment]), history.recommended).items()
        if key not in Config.model_fields:
            raise unknown("setting", key, Config.model_fields)
        present = {spelling for cell in cells for spelling in _spellings(cell.config, key)}
        text = str(value).strip().lower()
        text = text if text in present else history.as_meant({key: text})[key]
        if text not in present:
            raise unknown(f"{key} in this sweep:", text, present)
        wanted.setdefault(key, set()).add(text)
    kept = [cell for cell in cells if all(_spellings(cell.config, key) & texts for key, texts in wanted.items())]
    if not kept:
        raise InputError("no cell matches all of the filters")
    return kept


def _spellings(config: Config, key: str) -> set[str]:
    """A spec matches whole, or by its name alone."""
    text = str(getattr(config, key)).lower() or "none"
    return {text, text.partition(":")[0]}

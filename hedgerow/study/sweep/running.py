"""Running a sweep."""

from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from hedgerow.aggregation.stages import STAGES
from hedgerow.algorithms import make_algorithm
from hedgerow.attacks import make_attack
from hedgerow.common.devices import parse_device
from hedgerow.common.errors import HedgerowError, InputError, UnknownNameError
from hedgerow.common.locking import is_unused
from hedgerow.common.spec import links_of
from hedgerow.common.user_code import load_plugins
from hedgerow.experiment.config import Config
from hedgerow.experiment.shares import dataset_of
from hedgerow.runs.records import read_summary
from hedgerow.server.stopping import StopSignals
from hedgerow.strategies.chain import build_rule
from hedgerow.tasks import DATASETS, PARTITIONS

from .changes import ChangeWatch, changed_cells, policy, settle_changes
from .grid import Sweep
from .manifest import MANIFEST, add_to_manifest, cell_path, failure_path, read_failure, record_failure
from .parcel import packed
from .shards import claimed, taking_turns
from .workers import default_together, gpus_for, run_here

OnCell = Callable[[str, str | None], None]
"""Called with a cell's name when it ends, and with the reason if it failed."""


def check_names(sweep: Sweep) -> None:
    """A misspelling stops the sweep before it starts, as does a fault in every cell. Any other ends its cell alone."""
    builders = {
        "dataset": DATASETS.build,
        "partition": PARTITIONS.build,
        "algorithm": make_algorithm,
        "attack": make_attack,
        "strategy": lambda spec: build_rule(spec, f=0),
        "stages": lambda specs: [STAGES.build(spec) for spec in links_of(specs) if specs],
        "device": parse_device,
    }

    @cache
    def fault(plugins: tuple[str, ...], key: str, spec: str) -> InputError | None:
        try:
            load_plugins(plugins)
            builders[key](spec)
        except UnknownNameError:
            raise
        except InputError as error:
            return error
        except Exception:  # A plugin can raise anything, and its cell will record where.
            return None

    faults = [
        [error for key in builders if (error := fault(config.plugins, key, getattr(config, key)))]
        for config in sorted(sweep.cells.values(), key=lambda config: config.plugins)
    ]
    if faults and all(faults):
        raise faults[0][0]


def summary_of(directory: Path, name: str) -> dict[str, Any] | None:
    """None for a damaged cell too: running it then fails, with the cause."""
    try:
        return read_summary(cell_path(directory, name))
    except (InputError, OSError):
        return None


def unfinished(sweep: Sweep, directory: Path) -> dict[str, Config]:
    return {name: config for name, config in sweep.own_cells.items() if not summary_of(directory, name)}


def still_to_run(sweep: Sweep, directory: Path) -> dict[str, Config]:
    """The unfinished cells and those that will start again, unless the sweep is refused. Nothing is written."""
    check_names(sweep)
    changed, _ = changed_cells(sweep, directory)
    again = changed if policy(sweep) == "restart" else ()
    return unfinished(sweep, directory) | {name: config for name, config in sweep.own_cells.items() if name in again}


def default_jobs(sweep: Sweep) -> int:
    return len(gpus_for(sweep.cells)) or psutil.cpu_count(logical=False) or 1


def run_sweep(
    sweep: Sweep,
    directory: Path,
    jobs: int | None,
    on_cell: OnCell,
    ray_address: str | None = None,
    together: int | None = 1,
    is_command: bool = False,
) -> dict[str, str]:
    """Run what is unfinished, resuming cells that were stopped. Returns the reason for each failed cell."""
    check_names(sweep)
    if not is_unused(directory) and not (directory / MANIFEST).exists():
        raise InputError(f"{directory} holds other files; choose a new or empty directory")
    failures: dict[str, str] = {}
    with claimed(directory, sweep.shard), StopSignals() as signals, signals.welcome():
        with taking_turns(directory):
            settle_changes(sweep, directory)
            add_to_manifest(directory, sweep)
            cells = unfinished(sweep, directory)
            if not ray_address:
                _fetch({(config.dataset, config.data_version): config for config in cells.values()}.values())
        watch, parcel = ChangeWatch(sweep, directory), packed(cells.values())
        for name in cells:
            failure_path(directory, name).unlink(missing_ok=True)
        if ray_address:
            from .cluster import run_on_cluster

            ended = run_on_cluster(cells, directory, ray_address, parcel)
        else:
            jobs, together = jobs or default_jobs(sweep), together or default_together(cells)
            ended = run_here(cells, directory, jobs, together, signals, parcel, is_command)
        try:
            for name in ended:
                if not summary_of(directory, name):
                    if not read_failure(directory, name):
                        record_failure(directory, name, "its process ended before the run had finished")
                    failures[name] = read_failure(directory, name) or ""
                on_cell(name, failures.get(name))
                watch.check(name)
        finally:
            ended.close()
    return failures


def _fetch(datasets: Collection[Config]) -> None:
    """Once, and not in each cell. If only some data is not to be had, the cells that need it fail by themselves."""
    errors = []
    for config in datasets:
        try:
            dataset_of(config).fetch()
        except HedgerowError as error:
            errors.append(error)
    if errors and len(errors) == len(datasets):
        raise errors[0]

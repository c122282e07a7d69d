"""Running a sweep's cells in processes on this machine."""

import logging
import math
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from functools import cache
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

import torch

from hedgerow.common.devices import usable_gpus
from hedgerow.common.errors import HedgerowError
from hedgerow.common.memory import explaining_out_of_memory
from hedgerow.common.processes import start_child, stop_children
from hedgerow.engines.launch import run_experiment
from hedgerow.engines.together import run_together, shared_training
from hedgerow.experiment.config import Config
from hedgerow.runs.records import SUMMARY
from hedgerow.runs.user_code_hashes import factories_of
from hedgerow.server.stopping import Stopped, StopSignals

from .grid import as_cell
from .manifest import cell_path, reason_for, record_failure
from .parcel import unpack

log = logging.getLogger(__name__)

# Rules import these on first use, which would take longer than a small cell's training.
_SLOW_IMPORTS = ("scipy.cluster.hierarchy",)
_FEW = 8


def _start(target: Callable[..., None], *arguments: object, from_here: bool = False) -> BaseProcess:
    """With the caller's script hidden. The child would run it again, and gets what it needs in a parcel instead."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        return start_child(target, *arguments, preload=_SLOW_IMPORTS, from_here=from_here)
    finally:
        sys.modules["__main__"] = main


def gpus_for(cells: Mapping[str, Config]) -> list[torch.device]:
    wanted = any(config.device != "cpu" for config in cells.values())
    return _probed_gpus() if wanted and torch.cuda.device_count() else []


@cache
def _probed_gpus() -> list[torch.device]:
    """A process keeps its context on each card that it tries, which in exclusive mode would lock the workers out."""
    answers, sender = multiprocessing.Pipe(duplex=False)
    with answers:
        with sender:
            child = _start(_send_usable_gpus, sender)
        child.join()
        if child.exitcode:
            raise HedgerowError(f"cannot try the CUDA devices: {_ending(child.exitcode)}; set device = cpu")
        return [torch.device("cuda", index) for index in answers.recv_bytes()]


def _send_usable_gpus(sender: Connection) -> None:
    sender.send_bytes(bytes(device.index for device in usable_gpus()))


def default_together(cells: Mapping[str, Config]) -> int:
    """A CPU is busy enough with one cell."""
    return 64 if gpus_for(cells) and all(config.device != "cpu" for config in cells.values()) else 1


def run_here(
    cells: Mapping[str, Config],
    directory: Path,
    jobs: int,
    together: int,
    signals: StopSignals,
    parcel: bytes,
    is_command: bool = False,
) -> Generator[str, None, None]:
    """Yields each cell's name as it ends. `is_command` says that this process does nothing but run the sweep."""
    waiting, gpus = batches(cells, min(together, math.ceil(len(cells) / jobs))), gpus_for(cells)
    running: dict[int, tuple[list[str], BaseProcess]] = {}
    from_here = is_command and not gpus and _are_worth_forking(list(cells.values()))
    try:
        while waiting or running:
            for slot in range(min(jobs, len(cells))):
                if waiting and slot not in running:
                    configs = {name: _placed(cells[name], slot, gpus) for name in waiting.pop(0)}
                    with signals.held_back():
                        running[slot] = list(configs), _start(_work, configs, directory, parcel, from_here=from_here)
            wait([process.sentinel for _, process in running.values()])
            for slot, (names, process) in list(running.items()):
                if process.exitcode is None:
                    continue
                del running[slot]
                for name in names:
                    if len(names) > 1 and not (cell_path(directory, name) / SUMMARY).exists():
                        # Alone it has all the memory, and a failure is certainly its own.
                        log.info("%s did not finish beside other cells, so it runs alone.", name)
                        waiting.append([name])
                        continue
                    if process.exitcode and len(names) == 1:
                        record_failure(directory, name, _ending(process.exitcode))
                    yield name
    finally:
        stop_children(process for _, process in running.values())


def _are_worth_forking(cells: Sequence[Config]) -> bool:
    """A helper's imports pay for themselves over many cells. And cells must not share what a user's code has opened."""
    has_own_code = any(config.plugins or any(factories_of(config)) for config in cells)
    return len(cells) <= (1 if has_own_code else _FEW) and all(as_cell(config).threads == 1 for config in cells)


def batches(cells: Mapping[str, Config], size: int) -> list[list[str]]:
    """The cells that each process takes."""
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for name, config in cells.items():
        alike[(size > 1 and shared_training(config)) or name].append(name)
    return [names[start : start + size] for names in alike.values() for start in range(0, len(names), size)]


def _ending(status: int) -> str:
    if status == -9:
        return "its process was killed (signal 9), which is what the system does when memory runs out"
    return f"its process was killed by signal {-status}" if status < 0 else f"its process ended with status {status}"


def _placed(config: Config, slot: int, gpus: Sequence[torch.device]) -> Config:
    """The cells take the GPUs in turn."""
    device = str(gpus[slot % len(gpus)]) if gpus and config.device in ("auto", "cuda") else config.device
    return as_cell(config).model_copy(update={"device": device})


def _work(configs: Mapping[str, Config], directory: Path, parcel: bytes) -> None:
    torch.set_num_threads(max(config.threads or 1 for config in configs.values()))
    try:
        if len(configs) > 1:
            unpack(parcel)
            run_together({cell_path(directory, name): config for name, config in configs.items()})
        else:
            _run_alone(*next(iter(configs.items())), directory, parcel)
    except Stopped as stop:
        sys.exit(stop.exit_code)


def _run_alone(name: str, config: Config, directory: Path, parcel: bytes) -> None:
    try:
        unpack(parcel)
        with explaining_out_of_memory():
            run_experiment(config, cell_path(directory, name), resume=True)
    except Exception as error:  # One failed cell stops no other.
        record_failure(directory, name, reason_for(error))

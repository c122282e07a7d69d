"""Child processes that start quickly and do not outlive their parent."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import Any

from .terminal import guarded_terminal, show_log

_GRACE_SECONDS = 20


def start_child(target: Callable[..., None], *arguments: Any, preload: Iterable[str] = ()) -> BaseProcess:
    """Children are forked from a clean helper that has imported the target's module, so they share PyTorch's memory."""
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload([target.__module__, *preload])
    process = context.Process(target=_child, args=(target, arguments, dict(os.environ)))
    process.start()
    return process


def _child(target: Callable[..., None], arguments: tuple[Any, ...], environment: dict[str, str]) -> None:
    # The helper's environment is the one from when it started.
    os.environ.update(environment)
    # Ctrl-C reaches the whole process group, and the parent decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    show_log(level=logging.WARNING)
    with guarded_terminal():
        target(*arguments)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def stop_children(processes: Iterable[BaseProcess]) -> None:
    processes = list(processes)
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(_GRACE_SECONDS)
        process.kill()
        process.join()

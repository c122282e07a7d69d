"""Child processes that start quickly and do not outlive their parent."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import Any

from .terminal import guarded_terminal, show_log

_GRACE_SECONDS = 20


def start_child(
    target: Callable[..., None], *arguments: Any, preload: Iterable[str] = (), from_here: bool = False
) -> BaseProcess:
    """Children are forked from a clean helper that has imported the target's module, so they share PyTorch's memory.

    `from_here` forks this process instead where that is safe, which saves importing it all again. The child has none
    of this process's threads, so it must keep PyTorch to one.
    """
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    is_safe = sys.platform == "linux" and threading.active_count() == 1
    context: Any = multiprocessing.get_context("fork" if from_here and is_safe else method)
    context.set_forkserver_preload([target.__module__, *preload])
    process = context.Process(target=_child, args=(target, arguments, dict(os.environ)))
    process.start()
    return process


def _child(target: Callable[..., None], arguments: tuple[Any, ...], environment: dict[str, str]) -> None:
    # The helper's environment is the one from when it started.
    os.environ.update(environment)
    # Ctrl-C reaches the whole process group, and the parent decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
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

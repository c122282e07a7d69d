"""One process at a time in a directory.

The lock is `flock`, which the system frees however a process ends. On a file system without it, filelock leaves a mark
instead: a file that names the process and its host.
"""

import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from .errors import InputError

LOCK = ".lock"


@contextmanager
def exclusive(directory: Path) -> Iterator[None]:
    """Create and hold `directory`."""
    # Long enough to outlast a look by `is_held`.
    lock = FileLock(directory / LOCK, timeout=0.2)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "flock not supported")
            lock.acquire()
    except Timeout:
        if _is_flocked(directory) is None:
            raise InputError(
                f"{directory} is marked as in use. Its file system has no flock, so the mark can outlive its process; "
                f"if no process on any host uses the directory, delete {directory / LOCK}"
            ) from None
        raise InputError(f"{directory} is in use by another process") from None
    except NotImplementedError:
        raise InputError(
            f"the file system of {directory} has no flock; upgrade filelock, or use another disk"
        ) from None
    except OSError as error:
        raise InputError(f"cannot use {directory} as a directory: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def is_held(directory: Path) -> bool:
    """Whether a process holds `directory` now. Asking writes nothing, so it needs no more than the right to read."""
    try:
        return _is_marked(directory) if (flocked := _is_flocked(directory)) is None else flocked
    except (FileNotFoundError, NotADirectoryError):
        return False


def _is_flocked(directory: Path) -> bool | None:
    """None if the system cannot say."""
    import fcntl

    try:
        with (directory / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _is_marked(directory: Path) -> bool:
    """A process on another host cannot be seen from here, so its mark stands."""
    process, host, *_ = [*(directory / LOCK).read_text(errors="replace").split(), "", ""]
    return process.isdecimal() and (host != socket.gethostname() or psutil.pid_exists(int(process)))


def is_unused(directory: Path) -> bool:
    """Whether it holds nothing, or only the hidden files that a crash at the very start leaves."""
    return not directory.is_dir() or all(path.name.startswith(".") for path in directory.iterdir())

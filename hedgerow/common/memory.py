"""How much of the host's memory this process may still take, and what happens when it runs out."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

from .errors import HedgerowError, InputError, excerpt

PROC = Path("/proc/self")
# For each version of cgroups: the limit, the use, and the entries of memory.stat for cache that the kernel can drop.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
# A library may start a thread for each core, whose stack and buffers count against the limit though barely used.
_BYTES_PER_THREAD = 48 * 2**20
# PyTorch gives most of these as a plain RuntimeError.
_EXHAUSTED = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|_STATUS_ALLOC_FAILED")


def free_host_memory() -> int:
    """The least that the machine, the process's cgroups and its own limits leave."""
    free = psutil.virtual_memory().available
    return max(min([free, *_left_in_cgroups(), *_left_under_limits()]), 0) if sys.platform == "linux" else free


def _left_under_limits() -> Iterator[int]:
    process = psutil.Process()
    used = process.memory_info()
    for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - size


def _left_in_cgroups() -> Iterator[int]:
    for version, folder in _cgroup_folders():
        limit, usage, cache = _CGROUP_FILES[version]
        # A group with no limit has no such file, or says "max".
        with suppress(OSError, ValueError):
            left = int((folder / limit).read_text()) - int((folder / usage).read_text())
            entries = map(str.split, (folder / "memory.stat").read_text().splitlines())
            yield left + sum(int(size) for key, size in entries if key in cache)


def _cgroup_folders() -> Iterator[tuple[str, Path]]:
    """This process's group and each one above it, since any of them may hold the limit."""
    try:
        groups = [line.split(":", 2) for line in (PROC / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (PROC / "mountinfo").read_text(errors="replace").splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        for mount in mounts:
            root, place, version, options = mount[3], Path(mount[4]), mount[-3], mount[-1]
            first = version == "cgroup" and "memory" in options.split(",") and "memory" in controllers.split(",")
            if first or (version == "cgroup2" and not controllers):
                # In a container the mount may begin at the container's own group.
                path = PurePosixPath(group)
                inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                yield from ((version, place / part) for part in (inner, *inner.parents))


def is_out_of_memory(error: BaseException | None) -> bool:
    """On the host or on a GPU, also where another error was raised from it."""
    if error is None:
        return False
    exhausted = isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _EXHAUSTED.search(str(error)))
    return bool(exhausted) or is_out_of_memory(error.__cause__)


@contextmanager
def explaining_out_of_memory(advice: str = "") -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = excerpt(". ".join(str(error).split(". ")[:2])) or "an allocation failed"
        raise HedgerowError(f"out of memory ({cause}). {advice}".strip()) from error


@contextmanager
def within_free_memory(what: str) -> Iterator[None]:
    """Refuse to build something that does not fit. Linux would grant the memory, and kill the process as it fills."""
    free, process, limits = free_host_memory(), psutil.Process(), None
    # The limit is the whole process's, so only one thread may move it.
    if sys.platform == "linux" and threading.current_thread() is threading.main_thread():
        limits = process.rlimit(psutil.RLIMIT_DATA)
        ceiling = process.memory_info().data + free + _BYTES_PER_THREAD * (psutil.cpu_count() or 1)
        if limits[0] == psutil.RLIM_INFINITY or ceiling < limits[0]:
            process.rlimit(psutil.RLIMIT_DATA, (ceiling, limits[1]))
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"{what} does not fit in the {free / 1e9:.1f} GB of memory that is free") from error
    finally:
        if limits:
            process.rlimit(psutil.RLIMIT_DATA, limits)

"""Access to the settings of glibc's allocator."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def load_glibc() -> ctypes.CDLL | None:
    """None under any other C library."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

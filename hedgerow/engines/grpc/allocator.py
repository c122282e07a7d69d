"""Making the C library give a server's message buffers back to the system.

glibc keeps freed blocks of up to 32 MiB in several pools, which the threads of the clients' streams fill in turn. Left
alone, these grow to several times a round's updates.
"""

from hedgerow.common.glibc import M_MMAP_THRESHOLD, load_glibc

_LARGE_BLOCK_BYTES = 2**18
# Below this the memory is not worth the page faults.
_LARGE_ROUND_BYTES = 2**24


class Allocator:
    def __init__(self, round_bytes: int = 0, is_fleet: bool = False) -> None:
        """For large rounds and fleets, each large block in the process gets pages of its own from now on."""
        self._glibc = load_glibc() if is_fleet or round_bytes >= _LARGE_ROUND_BYTES else None
        if self._glibc:
            self._glibc.mallopt(M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)

    def trim(self) -> None:
        """Give back the pages of the small blocks, in which gRPC receives a message."""
        if self._glibc:
            self._glibc.malloc_trim(0)

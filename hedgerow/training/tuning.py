"""Speed for a simulation's loop on a CPU that changes no result. It costs memory that a client's board may not have."""

from importlib.util import find_spec

from hedgerow.common.glibc import M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, load_glibc
from hedgerow.models.cct import CCT

from .descent import Descent, LoopDescent

_KEPT_BYTES = 2**28
# The most that glibc accepts.
_LARGEST_KEPT_BLOCK_BYTES = 2**25


def tune_for_cpu(descent: Descent) -> None:
    if not isinstance(descent, LoopDescent):
        return
    _keep_freed_memory()
    if type(model := descent.model) is CCT and find_spec("numba"):
        from .pooling import CompiledMaxPool

        for place, layer in enumerate(model.tokeniser):
            if CompiledMaxPool.can_replace(layer):
                model.tokeniser[place] = CompiledMaxPool()


def _keep_freed_memory() -> None:
    """glibc would hand each step's activations back to the system, and the next step would fault them in again."""
    if glibc := load_glibc():
        glibc.mallopt(M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK_BYTES)
        glibc.mallopt(M_TRIM_THRESHOLD, _KEPT_BYTES)

"""Speed for a simulation on a CPU. It costs memory that a client's board may not have."""

import numpy as np

from hedgerow.common.glibc import M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, load_glibc

from .batching import unmet_by_sparse
from .trainer import Trainer

_KEPT_BYTES = 2**28
# The most that glibc accepts.
_LARGEST_KEPT_BLOCK_BYTES = 2**25
# Sparse steps must repay loading Numba, and rearranging the weights for each client.
_SPARSE_FROM_PRODUCTS, _SPARSE_FROM_SAMPLES = 2**28, 128
_MOST_NONZERO = 1 / 3
SPARSE_BYTES = 100 * 10**6
"""The most that `auto` spends on a copy of the nonzero inputs."""


def tune_for_cpu(cohort: Trainer, clients: int, samples: int) -> None:
    """A round has this many clients, and a typical one trains on this many samples in it."""
    keep_freed_memory()
    if cohort.settings.batching == "auto" and _gains_from_sparse_steps(cohort, clients, samples):
        cohort.take_sparse_steps()


def _gains_from_sparse_steps(cohort: Trainer, clients: int, samples: int) -> bool:
    """This reads neither a clock nor the number of rounds, so a resumed or extended run makes the same choice."""
    settings, count = cohort.settings, len(cohort.samples.labels)
    # Runs that earlier releases began took dense steps.
    if settings.data_version == 1 or unmet_by_sparse(settings, cohort.descent, cohort.samples):
        return False
    if samples < _SPARSE_FROM_SAMPLES or clients * samples * cohort.layout.size < _SPARSE_FROM_PRODUCTS:
        return False
    inputs = cohort.dataset.batch(cohort.samples.take(np.arange(0, count, count // 256 + 1)))[0]
    share = inputs.count_nonzero().item() / inputs.numel()
    return share <= _MOST_NONZERO and 8 * share * count * inputs[0].numel() <= SPARSE_BYTES


def keep_freed_memory() -> None:
    """glibc would hand each step's activations back to the system, and the next step would fault them in again."""
    if glibc := load_glibc():
        glibc.mallopt(M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK_BYTES)
        glibc.mallopt(M_TRIM_THRESHOLD, _KEPT_BYTES)

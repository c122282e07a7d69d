"""The accountant: what the noise on a client's updates is worth in differential privacy."""

import logging
import math
import warnings
from collections.abc import Iterable

import numpy as np

from hedgerow.common.errors import InputError

# The orders of Renyi divergence among which the accountant takes the best, wide enough for any useful epsilon.
_ORDERS = (1 + np.geomspace(1e-3, 1e5, 400)).tolist()


def epsilon(noise: float, rounds: int, delta: float = 1e-5) -> float:
    """The privacy that a client has spent after sending `rounds` updates, by Opacus's Renyi accountant.

    It holds for any two data sets that the client might have, against anyone who sees its updates, the server included.
    So two clipped updates may lie twice the clip apart, and sampling earns no discount: the server knows whom it chose.

    Args:
        noise: The standard deviation of the noise on each value, as a multiple of the clip.
        rounds: How many updates the client has sent.
        delta: The delta at which epsilon is stated.

    Examples:
        >>> round(epsilon(noise=20, rounds=10), 1)
        1.3
    """
    if not (0 < noise < math.inf and rounds >= 0 and 0 < delta < 1):
        raise InputError(f"epsilon needs noise > 0, rounds >= 0 and 0 < delta < 1, not {noise}, {rounds} and {delta}")
    return composed_epsilon([(noise, rounds)], delta)


def composed_epsilon(spells: Iterable[tuple[float, int]], delta: float) -> float:
    """`epsilon` for several spells together, each with its noise and its rounds."""
    # Importing Opacus configures the root logger, unless that has a handler already.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        from opacus.accountants import RDPAccountant
    except ImportError:
        raise InputError("accounting for privacy needs Opacus; install 'hedgerow[privacy]'") from None
    finally:
        logging.root.removeHandler(placeholder)
    accountant = RDPAccountant()
    accountant.history = [(noise / 2, 1.0, rounds) for noise, rounds in spells if rounds]
    with warnings.catch_warnings():
        # The bound holds at any order, the first and the last too.
        warnings.filterwarnings("ignore", "Optimal order is the")
        return max(float(accountant.get_epsilon(delta, alphas=_ORDERS)), 0.0)

"""The signs by which `agreement-filter` judges clients. A penalty is the logarithm of what a weight is divided by."""

import math
from collections.abc import Sequence

import numpy as np

from hedgerow.strategies.groups import excess
from hedgerow.strategies.ledger import Ledger

# A cosine or a gap between cosines below the first says nothing, and a median one of the second is a shared course.
FAINT, CLEAR = 0.05, 0.2
# A client is suspect below this part of the median cosine, and has lost most of its weight this part further down.
SUSPECT_BELOW, FALLS_OVER = 0.25, 0.3
MOST_PENALTY = 7.0
# A client's agreement with the others excuses it from the first of these, and wholly at the second.
EXCUSED = (0.15, 0.25)
# A claim counts in full at this part of the median agreement, or at this agreement if that is more.
ENDORSED_PART, LEAST_ENDORSED = 0.8, 0.1
# It counts for less below this part of the median cosine with the model's way, or with the round's other updates.
LEADING_PART = 0.6
RECORD_RATES, DEBT_RATE = np.array([[0.1], [0.01]]), 0.002
# An excess divides a weight by the first of these powers at once, and in time by the second as well.
INSTANT_POWER, LASTING_POWER = 2.0, 25.0
# Whoever only holds the model back may be honest and ignored. More than this, or a debt, would keep it so.
HOLDING_BACK_COSTS = 2.0


def contradiction(aligned: np.ndarray, agreed: np.ndarray, f: int) -> np.ndarray:
    """`aligned` is a recent cosine with the model's whole way, and `agreed` the run's mean cosine with other clients.

    The first is positive while the way lowers the client's loss, and wrong labels turn it negative. So does a rare
    class, but its holder has agreed with the others on the rest. The second finds a client who is leading the way.
    """
    unexcused = np.interp(agreed, EXCUSED, (1, 0))
    return np.maximum(unexcused * _dissent(aligned, f), _dissent(agreed, f))


def _dissent(cosines: np.ndarray, f: int, part: float = SUSPECT_BELOW) -> np.ndarray:
    # Where most clients share no course, it means nothing to oppose it.
    shared = min(max(float(median(cosines)) - FAINT, 0) / (CLEAR - FAINT), 1)
    # Many faulty clients widen the spread themselves, and a few clients measure it poorly.
    return np.minimum(shortfall(cosines, spreads=1 + 1 / f, part=part), MOST_PENALTY * shared**2)


def shortfall(cosines: np.ndarray, spreads: float, part: float = SUSPECT_BELOW) -> np.ndarray:
    """A penalty for lying below this part of the median cosine, and by more than so many median deviations."""
    typical = float(median(cosines))
    if cosines.min() >= part * typical:
        return np.zeros(len(cosines))
    bar = min(part * typical, typical - max(FAINT, spreads * median(np.abs(cosines - typical))))
    return np.minimum(2 * ((bar - cosines).clip(0) / max(FALLS_OVER * typical, FAINT)) ** 2, MOST_PENALTY)


def endorsement(
    agreed: np.ndarray, agreement: np.ndarray, aligned: np.ndarray, recent: np.ndarray | None, f: int
) -> np.ndarray:
    """How far each claim of size counts, from 0 to 1. `agreement` is this round's, and `recent` with the last steps.

    An honest large client has the least noise, so it agrees with the others and with the model's way as most do. One
    that earns its credit and then does harm with it is given away by the others, who push back against those steps.
    """
    earned = (agreed / max(ENDORSED_PART * median(agreed), LEAST_ENDORSED)).clip(0, 1) ** 2
    welcome = 1 if recent is None else min(max(float(median(recent)) / LEAST_ENDORSED, 0), 1)
    return earned * welcome * np.exp(-_dissent(aligned, f, LEADING_PART) - _dissent(agreement, f, LEADING_PART))


def copying(likeness: np.ndarray, f: int) -> np.ndarray:
    """Clients who are alike share one weight. The usual number of such clients counts as one."""
    alike = np.square(np.square(likeness.clip(0))).sum(axis=1).clip(1)
    return np.log((alike / median(alike)).clip(1, f))


def steering(
    pulls: np.ndarray, responses: np.ndarray, ledger: Ledger, ids: Sequence[int], rounds: np.ndarray, f: int
) -> tuple[np.ndarray, np.ndarray]:
    """The penalty for standing out in a group, and the ledger's new rows. A low pull holds the model back."""
    readings = np.hstack([pulls, responses])
    readings, (n, kinds) = readings - median(readings), readings.shape
    rows = ledger.read(ids, np.zeros((n, 1 + kinds * (1 + len(RECORD_RATES)))))
    debts, variances, averages = rows[:, 0], rows[:, 1 : 1 + kinds], rows[:, 1 + kinds :].reshape(n, -1, kinds)
    rates = np.maximum(RECORD_RATES, 1 / rounds[:, None, None])
    variances = variances + rates[:, 0] * ((readings - averages[:, 0]) ** 2 - variances)
    averages = averages + rates * (readings[:, None] - averages)

    # A spread is no less than what chance gives an average of this length, and a few clients measure it poorly.
    usual_rates = median(rates)
    noise = np.sqrt(median(variances) * usual_rates / 2).clip(1 / n**2)
    # A newcomer's average is over fewer rounds, so chance moves it further.
    records = averages * np.sqrt(usual_rates / rates).clip(max=1)
    both_sides = excess(np.hstack([records, -records]).reshape(n, -1), f, np.tile(noise.ravel(), 2))
    above, below = np.log(both_sides.reshape(n, 2, -1, kinds).max(axis=2)).transpose(1, 0, 2)
    holding_back, below = np.hsplit(below, [pulls.shape[1]])
    charges = np.hstack([above, below]).max(axis=1)
    debts = debts + DEBT_RATE * (charges - debts)
    mild = np.minimum(INSTANT_POWER * holding_back.max(axis=1), math.log(HOLDING_BACK_COSTS))
    penalties = np.maximum(INSTANT_POWER * charges, mild) + LASTING_POWER * debts
    return penalties, np.column_stack([debts, variances, averages.reshape(n, -1)])


def vouched(values: np.ndarray, f: int) -> float:
    """The (f + 1)-th largest, which some honest client reaches."""
    return float(np.sort(values)[-1 - f])


def median(values: np.ndarray) -> np.ndarray:
    """Over the clients. On so few numbers NumPy's own takes several times as long."""
    ordered = np.sort(values, axis=0)
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2

"""The scores that clients report of themselves, combined so that f liars move them by a bounded amount."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from hedgerow.aggregation.step import median_metrics
from hedgerow.common.protocol import ACCURACY, LOSS
from hedgerow.experiment.plan import Plan
from hedgerow.models.objectives import Regression
from hedgerow.runs.site_status import MAX_LISTED
from hedgerow.training.metrics import BUILT_IN, MOST_ENTRIES, metric_of

Report = tuple[int | None, dict[str, float]]
"""A site's claimed number of rows, and its finite metrics."""

# In a pooled score, a site's rows and loss count for at most these multiples of the (f + 1)-th largest,
_MOST_ROWS, _MOST_LOSS = 2, 5
# and a score between 0 and 1 for at most this much more than the (f + 1)-th best.
_MOST_LEAD = 0.2


def combined(reports: Mapping[int, Report], plan: Plan) -> dict[str, Any]:
    """The entries for a round's record. The headline is the pooled score under a schema, and otherwise the median."""
    config, classifies = plan.config, not isinstance(plan.dataset.objective, Regression)
    ranges = {ACCURACY: (0, 1)} if classifies else {}
    ranges |= {LOSS: (0, math.inf)} | {
        key: (0, 1) if metric_of(key) in BUILT_IN else (-math.inf, math.inf) for key in _keys(reports, config.metrics)
    }
    claims, doubts = {key: dict[int, float]() for key in (ACCURACY, *ranges)}, dict[int, str]()
    for site, (_, told) in sorted(reports.items()):
        for key in (key for key in ranges if key in told):
            if ranges[key][0] <= told[key] <= ranges[key][1]:
                claims[key][site] = told[key]
            else:
                doubts[site] = f"its {key} of {told[key]:.3g} is impossible, and is not pooled"
    # What only a minority could measure may be the liars' alone.
    # Few clients may hold a class, so for an entry it is enough that most of them are honest.
    few = len(reports) // 2
    too_few = {key: few if metric_of(key) == key else min(few, 2 * (plan.rule.f or 0)) for key in claims}
    claims = {key: told if len(told) > too_few[key] else {} for key, told in claims.items()}
    pools = {key: _Pool() for key in claims}
    for key in claims.keys() & {ACCURACY, LOSS, *BUILT_IN}:
        if told := {site: (rows, value) for site, value in claims[key].items() if (rows := reports[site][0])}:
            rows, values = np.array(list(told.values()), float).T
            liars = min(max(plan.rule.f or 0, 1), (len(told) - 1) // 2)
            most = _most_loss(values, liars, classifies) if key == LOSS else _most_score(values, rows, liars)
            pools[key] = _pool(capped(rows, config.weight_cap, liars), np.minimum(values, most))
            for site, value in ((site, value) for site, (_, value) in told.items() if value > most):
                doubts.setdefault(
                    site, f"its {key} of {value:.3g} is far above the others', and is pooled as {most:.3g}"
                )
    medians = {key: median(told.values()) if told else math.nan for key, told in claims.items()}
    leading, worst = (ACCURACY, min) if classifies else (LOSS, max)
    scores: dict[str, Any]
    if plan.dataset.is_schema:
        # Nothing bounds a metric of the user's own, so its mean could be anything.
        scores = medians | {key: pools[key].mean for key in claims if key in (ACCURACY, LOSS, *BUILT_IN)}
        scores |= {"scored_rows": pools[leading].rows, "without_one_site": pools[leading].without_one}
    else:
        most = median_metrics([told for _, told in reports.values()])
        scores = medians | {key: most.get(key, math.nan) for key in (ACCURACY, LOSS)}
    for key, extreme in ((ACCURACY, min), (LOSS, max)):
        scores |= {f"{key}_pooled": pools[key].mean, f"{key}_median": medians[key]}
        scores[f"{key}_worst"] = extreme(claims[key].values(), default=math.nan)
    scores["worst_site"] = worst(claims[leading], key=claims[leading].__getitem__, default=None)
    scores |= {"reported_by": "clients", "doubted_sites": {str(site): doubts[site] for site in sorted(doubts)}}
    if len(reports) <= MAX_LISTED:
        scores["site_scores"] = {
            str(site): {"rows": rows} | {key: told[site] for key, told in claims.items() if site in told}
            for site, (rows, _) in sorted(reports.items())
        }
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in scores.items()}


def _keys(reports: Mapping[int, Report], metrics: tuple[str, ...]) -> list[str]:
    """Each metric, or its entries if it has some."""
    counts = Counter(key for _, (_, told) in sorted(reports.items()) for key in told if metric_of(key) != key)
    entries = sorted((key for key, _ in counts.most_common(MOST_ENTRIES)), key=lambda key: (len(key), key))
    return [key for name in metrics for key in [key for key in entries if metric_of(key) == name] or [name]]


def capped(rows: np.ndarray, weight_cap: float, liars: int) -> np.ndarray:
    return np.minimum(rows, min(weight_cap * np.median(rows), _MOST_ROWS * _vouched(rows, liars)))


def _vouched(claims: np.ndarray, liars: int) -> float:
    """The largest value that some honest site has certainly reached."""
    return float(np.sort(claims)[-1 - liars])


def _most_loss(losses: np.ndarray, liars: int, classifies: bool) -> float:
    # A cross-entropy near zero is no yardstick.
    return _MOST_LOSS * max(_vouched(losses, liars), classifies)


def _most_score(scores: np.ndarray, rows: np.ndarray, liars: int) -> float:
    """A score on few rows may be low by chance, so it vouches for two standard errors more."""
    return _vouched(scores + np.maximum(_MOST_LEAD, rows**-0.5), liars)


class _Pool(NamedTuple):
    mean: float = math.nan
    rows: int = 0
    without_one: list[float] | None = None


def _pool(weights: np.ndarray, scores: np.ndarray) -> _Pool:
    shares = weights / weights.sum()
    # Summed from both ends, since taking one enormous claim from the total would leave only rounding.
    parts = shares * scores
    others = np.append(0, parts[:-1].cumsum()) + np.append(parts[:0:-1].cumsum()[::-1], 0)
    means = others / (1 - shares) if len(scores) > 1 else None
    return _Pool(
        float(parts.sum()), int(weights.sum()), None if means is None else [float(means.min()), float(means.max())]
    )


def on_unseen_rows(scores: dict[str, Any], earlier: dict[str, Any], last_held_out: int) -> dict[str, Any]:
    """The scores to record for a run that sets `hold_out_rounds`, given those recorded before.

    Once the sites train on their held-out rows too, a score on those rows can only flatter. So the last score from
    before then stands, unless the model now does worse even on rows that it has seen.
    """
    if scores["scored_round"] <= last_held_out:
        return scores
    held = earlier.get("held_out", earlier)
    key, sign = ("loss", -1) if held["accuracy"] is None else ("accuracy", 1)
    worse = held[key] is not None and (scores[key] is None or sign * scores[key] < sign * held[key])
    return (scores if worse else held) | {"held_out": held}

"""The metrics in an app's replies. They are the nodes' own claims."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import MetricRecord, RecordDict

from hedgerow.aggregation.screener import Screener, sample_count
from hedgerow.aggregation.stages import Malformed
from hedgerow.common.errors import excerpt

from .replies import metrics_of, records_in

Outline = dict[tuple[str, ...], Hashable]
"""The path of each thing in a reply, and what kind of thing it is."""


def median_of(contents: Sequence[Any], weighted_by_key: str = "num-examples") -> Any:
    """The median of each metric that most nodes report; for a list, of each entry.

    It fits `FedAvg`'s `*_metrics_aggr_fn`, and the older API's `*_metrics_aggregation_fn`.

    Examples:
        >>> median_of([(100, {"accuracy": 0.5}), (100, {"accuracy": 0.6}), (10**9, {"accuracy": 1.0})])
        {'accuracy': 0.6}
    """
    if contents and isinstance(contents[0], tuple):
        return combined([metrics for _, metrics in contents])
    return MetricRecord(combined([metrics_of(content) for content in contents], weighted_by_key))


def combined(
    claims: Sequence[Mapping[str, Any]], weight_key: str | None = None, weights: Sequence[float] | None = None
) -> dict[str, Any]:
    """`median_of`; or, given weights, the weighted means."""
    reports: dict[tuple[str, Hashable], dict[int, Any]] = {}
    for place, metrics in enumerate(claims):
        for key, value in metrics.items():
            if key != weight_key and not isinstance(value, str | bytes) and is_finite(value):
                reports.setdefault((key, _kind(value)), {})[place] = value
    result = {}
    for (key, _), values in reports.items():
        if 2 * len(values) > len(claims):
            table = np.array(list(values.values()), float)
            middle = np.average(table, 0, [weights[place] for place in values]) if weights else np.median(table, 0)
            result[key] = middle.tolist()
    return result


def is_finite(value: Any) -> bool:
    """Whether a metric holds no NaN, and nothing so large that a sum would overflow."""
    if isinstance(value, list):
        return all(map(is_finite, value))
    return (
        not isinstance(value, int | float | np.number) or abs(value if isinstance(value, int) else float(value)) < 1e300
    )


def outline_of(metrics: Mapping[str, Any], *, finite: bool, under: tuple[str, ...] = ()) -> Outline:
    """With `finite`, a value that is not finite is of a kind of its own."""
    return {(*under, key): _kind(v) if not finite or is_finite(v) else "not finite" for key, v in metrics.items()}


def _kind(value: Any) -> str:
    if isinstance(value, list):
        return f"a list of {len(value)}"
    return "a number" if isinstance(value, int | float | np.number) else f"of type {type(value).__name__}"


def require_usual(outlines: Screener[Outline]) -> Outline:
    """What most replies hold. One that lacks some of it is dropped, since the app's own code would fail on it."""
    kept = outlines.kept
    counts = Counter(item for outline in kept.values() for item in outline.items())
    usual = {name: kind for (name, kind), count in counts.items() if 2 * count > len(kept)}

    def check(outline: Outline) -> None:
        for name, kind in usual.items():
            if (own := outline.get(name, "missing")) != kind and kind != "not finite":
                raise Malformed(f"its {excerpt('/'.join(name), 80)!r} is {own}, but in most replies it is {kind}")

    outlines.read(check)
    return usual


def alike(contents: Screener[RecordDict], weight_key: str | None, *, finite: bool) -> dict[int, RecordDict]:
    """The replies that hold what most do, without any other metrics. The rest are dropped.

    FedAvg ends the run if replies differ, and so would most functions of an app's own.
    """

    def outline(content: RecordDict) -> Outline:
        if weight_key and sample_count(metrics_of(content).get(weight_key)) is None:
            raise Malformed(f"it has no metric {weight_key!r}; add it, or set the strategy's weighted_by_key")
        found: Outline = {(name,): f"a {type(record).__name__}" for name, record in content.items()}
        for name, record in records_in(content, MetricRecord).items():
            found |= outline_of(record, finite=finite, under=(name,))
        return found

    def checked(content: RecordDict) -> RecordDict:
        if weight_key and (count := len(records_in(content, MetricRecord))) != 1:
            raise Malformed(f"it holds {count} metric records in common with the others, not one")
        # The count that passed may have been in a record that is now gone.
        if weight_key and sample_count(metrics_of(content).get(weight_key)) is None:
            raise Malformed(f"its {weight_key!r} is not where most replies have it")
        return content

    usual = require_usual(outlines := contents.read(outline))
    trimmed = {n: own if outlines.replies[n] == usual else _trimmed(own, usual) for n, own in contents.kept.items()}
    return Screener(trimmed, contents.dropped).read(checked).kept


def _trimmed(content: RecordDict, usual: Outline) -> RecordDict:
    trimmed = RecordDict(dict(content))
    for name, record in records_in(content, MetricRecord).items():
        trimmed[name] = MetricRecord({key: value for key, value in record.items() if (name, key) in usual})
        if (name,) not in usual:
            del trimmed[name]
    return trimmed

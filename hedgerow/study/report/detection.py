"""How well a rule's trust tells attackers from honest clients."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Detection(NamedTuple):
    true_positive_rate: float
    false_positive_rate: float | None
    auc: float | None
    """The chance that an attacker has less trust than an honest client of the same round. A tie counts half."""
    attacker_weight: float
    precision: float | None = None
    """The share of attackers among those flagged; None if nobody was."""


def detection_of(records: Iterable[Mapping[str, Any]]) -> Detection | None:
    """Over the rounds in which someone attacked and the rule ran; None if there were none.

    Replies that screening dropped are left out, since the rule never saw them.
    """
    totals = Counter[str]()
    ranked = weight = 0.0
    for record in records:
        dropped, attackers = set(map(int, record["dropped"])), set(record.get("attacker_ids", ()))
        clients = record.get("clients", range(len(record["trust"])))
        trust = {k: share for k, share in zip(clients, record["trust"], strict=True) if k not in dropped}
        bad = [share for client, share in trust.items() if client in attackers]
        if not bad or record["skipped"]:
            continue
        good = Counter(share for client, share in trust.items() if client not in attackers)
        honest = len(trust) - len(bad)
        # The record counts who was kept before it rounds the shares.
        totals.update(rounds=1, bad=len(bad), good=honest, pairs=len(bad) * honest)
        totals.update(caught=len(bad) - record["attackers_kept"], wronged=honest - record["honest_kept"])
        for own, times in Counter(bad).items():
            ranked += times * sum(count * ((share > own) + (share == own) / 2) for share, count in good.items())
        weight += sum(bad)
    if not totals:
        return None
    rates = (totals["wronged"] / totals["good"], ranked / totals["pairs"]) if totals["good"] else (None, None)
    flagged = totals["caught"] + totals["wronged"]
    precision = totals["caught"] / flagged if flagged else None
    return Detection(totals["caught"] / totals["bad"], *rates, weight / totals["rounds"], precision)

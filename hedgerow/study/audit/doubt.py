"""Whether a run's rule ended by doubting an honest client."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any


def doubted(records: Iterable[Mapping[str, Any]], sizes: Sequence[int], attackers: Collection[int]) -> list[int]:
    """The honest clients that had under half of their due in the last quarter of the rounds.

    A client's due is an equal share or its share of the samples, whichever is less, since a rule may go by either.
    """
    had, due = defaultdict[int, float](float), defaultdict[int, float](float)
    rounds = list(records)
    for record in (record for record in rounds[len(rounds) * 3 // 4 :] if not record["skipped"]):
        shares = zip(record.get("clients", range(len(sizes))), record["trust"], strict=True)
        trust = {client: share for client, share in shares if str(client) not in record["dropped"]}
        samples = sum(sizes[client] for client in trust)
        for client, share in trust.items():
            had[client] += share
            due[client] += min(1 / len(trust), sizes[client] / samples)
    return sorted(client for client in had if client not in attackers and had[client] < due[client] / 2)

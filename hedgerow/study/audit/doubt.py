"""Whether a run's rule ended by doubting an honest client."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from statistics import fmean
from typing import Any


def doubted(records: Iterable[Mapping[str, Any]], attackers: Collection[int]) -> list[int]:
    """The honest clients that had under half of an equal share of the trust in the last quarter of the rounds."""
    rounds, shares = list(records), defaultdict[int, list[float]](list)
    for record in (record for record in rounds[len(rounds) * 3 // 4 :] if not record["skipped"]):
        drawn = zip(record.get("clients", range(len(record["trust"]))), record["trust"], strict=True)
        trust = {client: share for client, share in drawn if str(client) not in record["dropped"]}
        for client, share in trust.items():
            shares[client].append(share * len(trust))
    return sorted(client for client, own in shares.items() if client not in attackers and fmean(own) < 0.5)

"""How each site of a run stands. This needs no PyTorch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median_low, mode
from typing import Any

from .client_scores import CLIENTS, finite, read_table
from .heartbeat import Presence

MAX_LISTED = 1000
SITE_STATES = ("connected", "slow", "dropped", "disconnected", "revoked", "took part", "unseen")
ABSENT, LATE = "not connected", "no reply"
# A site is slow if it takes this many times as long as the median site, and a second more.
_SLOW = 3


def site_rows(
    run: Path,
    clients: int,
    recent: Sequence[dict[str, Any]],
    scores: dict[str, Any],
    presence: Presence | None,
    doubted: Mapping[int, dict[str, Any]],
    *,
    live: bool,
) -> list[dict[str, Any]]:
    """Every site; or, of very many, those in the recent rounds or in trouble. A trust of 1 is an equal share."""
    trust, dropped = defaultdict[int, list[float]](list), dict[int, str | None]()
    doubts = defaultdict[int, list[str | None]](list)
    for record in recent:
        for site, share in zip(record.get("clients", range(clients)), record["trust"], strict=False):
            trust[site].append(share * len(record["trust"]))
            dropped[site] = record["dropped"].get(str(site))
            doubts[site].append(record.get("doubts", {}).get(str(site)))
    known = presence or Presence()
    connected = set(known.connected) if live and presence else None
    revoked, awaited, slow = (
        set(known.revoked),
        set(known.awaited),
        _slow(known) | _behind(recent[-1] if recent else {}),
    )
    own, rows = _own_scores(run, scores), []
    for site in range(clients) if clients <= MAX_LISTED else sorted({*trust, *revoked, *doubted, *slow}):
        reason = known.unready.get(site) or dropped.get(site)
        if site in revoked:
            state, reason = "revoked", None
        elif (site in slow and (connected is None or site in connected)) or reason == LATE:
            state, reason = "slow", slow.get(site, "its last update did not come in time")
        elif reason and reason != ABSENT and (connected is None or site in connected or site in known.unready):
            state = "dropped"
        elif connected is not None:
            state, reason = "connected" if site in connected else "disconnected", None
        else:
            state, reason = "disconnected" if reason else "took part" if site in trust else "unseen", None
        logged = doubted.get(site, {})
        doubt = _doubt(doubts[site]) or (
            f"doubted since round {logged['round']}: {logged['reason']}" if logged else None
        )
        row = {"id": site, "state": state, "reason": reason, "doubt": doubt, "doubted_since": logged.get("round")}
        row |= {"awaited": site in awaited}
        row |= {"connected": None if connected is None else site in connected}
        row |= {"reply_seconds": known.reply_seconds.get(site), "trust": None, "recent_trust": None}
        row |= {"trust": trust[site][-1], "recent_trust": fmean(trust[site])} if site in trust else {}
        rows.append(row | {"accuracy": None, "loss": None} | own.get(site, {}))
    return rows


def _doubt(rounds: Sequence[str | None]) -> str | None:
    """The rule's commonest reason, if it still doubts the site or did in most of these rounds, and how often it did."""
    reasons = [reason for reason in rounds if reason]
    if not reasons or not (rounds[-1] or 2 * len(reasons) > len(rounds)):
        return None
    return f"doubted in {len(reasons)} of its last {len(rounds)} rounds: {mode(reversed(reasons))}"


def _slow(presence: Presence) -> dict[int, str]:
    times = {site: presence.reply_seconds[site] for site in presence.connected if site in presence.reply_seconds}
    usual = median_low(times.values()) if times else 0
    late = {site: seconds for site, seconds in times.items() if seconds > _SLOW * usual + 1}
    reasons = {site: f"it takes {seconds:.0f} s, and the median site {usual:.1f} s" for site, seconds in late.items()}
    return reasons | dict.fromkeys(presence.resting, "it is left out for a while, after repeated timeouts")


def _behind(record: dict[str, Any]) -> dict[int, str]:
    """Those whom a round did not wait for, and whose answer is at least two rounds old."""
    asked = record.get("arrivals", {}) | record.get("awaited", {})
    ages = {int(site): record["round"] - number for site, number in asked.items()}
    return {site: f"it is {age} rounds behind" for site, age in ages.items() if age > 1}


def _own_scores(run: Path, scores: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """What the sites reported, or what the server measured on each natural client's samples."""
    if "site_scores" in scores:
        return {int(site): own for site, own in scores["site_scores"].items()}
    if not (run / CLIENTS / f"round-{scores.get('round')}.npz").exists():
        return {}
    ids = {name: site for site, name in enumerate(read_table(run, "trained")["name"].tolist())}
    marks = read_table(run, f"round-{scores['round']}")
    columns = read_table(run, "tested")["name"].tolist(), marks["accuracy"].tolist(), marks["loss"].tolist()
    return {
        ids[name]: {"name": name, "accuracy": finite(accuracy), "loss": finite(loss)}
        for name, accuracy, loss in zip(*columns, strict=True)
        if name in ids
    }

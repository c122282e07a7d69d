"""`hedgerow status`, for people."""

from collections.abc import Iterator
from typing import Any

from hedgerow.common.errors import listing
from hedgerow.common.text import printable

from .console import duration, further_scores, headline, percent

_MAX_SHOWN = 50
_WELL = ("connected", "took part", "unseen")


def status_text(status: dict[str, Any]) -> str:
    lines = [_progress(status)]
    if status["skipped"]:
        lines.append(f"The last round changed nothing: {status['skipped']}.")
    if status["scored_round"]:
        lines += [f"{headline(status)} in round {status['scored_round']}.", *further_scores(status)]
    lines += ["", *_table(status), ""]
    lines += [_event(event) for event in status["events"]]
    if status["rollback_to"]:
        lines.append(f"It can roll back to round {listing(status['rollback_to'])}.")
    return "\n".join(map(printable, lines)).rstrip()


def _progress(status: dict[str, Any]) -> str:
    state, place = status["state"], f"round {status['round']} of {status['rounds']}"
    left = "" if status["seconds_left"] is None else f", with about {duration(status['seconds_left'])} left"
    silence = duration(status["silent_seconds"] or 0)
    onward = f"--resume goes on after round {status['checkpoint'] or 0}{left}."
    if state == "waiting" and status["reason"]:
        return f"Paused after {place}: {status['reason']}."
    if state == "waiting":
        present = sum(bool(site["connected"]) for site in status["sites"])
        return f"Waiting for clients after {place}: {present} of {status['clients']} are connected."
    if state == "stopped":
        return f"Stopped after {place}{f' ({status[key]})' if status[key := 'reason'] else ''}. {onward}"
    if state == "dead":
        return f"Dead after {place}: the server ended without a word, {silence} ago. {onward}"
    if state == "unresponsive":
        return f"Unresponsive after {place}: the server still holds the directory, and has been silent for {silence}."
    return f"Running: {place}{left}." if state == "running" else f"{state.capitalize()} after {place}."


def _table(status: dict[str, Any]) -> Iterator[str]:
    """Of many sites, those that need a look: the ones in trouble, and then the least trusted."""
    sites = status["sites"]
    if len(sites) > _MAX_SHOWN:
        sites = sorted(sites, key=lambda s: (s["state"] in _WELL, s["trust"] is None, s["recent_trust"]))[:_MAX_SHOWN]
    rows = [["site", "state", "trust", "recently", "accuracy", "loss", ""]]
    for site in sites:
        notes = site["reason"], site["doubt"], status.get("doubted_sites", {}).get(str(site["id"]))
        note = ". ".join(filter(None, notes))
        trust = (_number(site[key], ".2f") for key in ("trust", "recent_trust"))
        scores = "-" if site["accuracy"] is None else percent(site["accuracy"]), _number(site["loss"], ".4g")
        rows.append([printable(f"{site['id']} {site.get('name', '')}".strip()), site["state"], *trust, *scores, note])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<>>>><", widths, strict=True)
        yield "  ".join(f"{cell:{side}{width or ''}}" for cell, side, width in cells).rstrip()
    if len(sites) < status["clients"]:
        yield f"These are {len(sites)} of {status['clients']:,} sites; --json lists more."
    yield "A trust of 1 is what the rule gives when it treats all sites alike."


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _event(event: dict[str, Any]) -> str:
    earlier = f"; the earlier result is in {event['earlier_result']}" if "earlier_result" in event else ""
    if "source" in event:
        return f"It started from {event['source']}."
    return f"It was {event['event']} {'to' if 'from_round' in event else 'after'} round {event['round']}{earlier}."

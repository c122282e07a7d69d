"""`hedgerow status`, for people."""

from collections.abc import Iterator
from typing import Any

from hedgerow.common.errors import listing
from hedgerow.common.text import printable
from hedgerow.runs.wording import progress

from .console import further_scores, headline, percent

_MAX_SHOWN = 50
_WELL = ("connected", "took part", "unseen")


def status_text(status: dict[str, Any]) -> str:
    lines = [progress(status)]
    if status["skipped"]:
        lines.append(f"The last round changed nothing: {status['skipped']}.")
    if status["scored_round"]:
        lines += [f"{headline(status)} in round {status['scored_round']}.", *further_scores(status)]
    lines += ["", *_table(status), ""]
    lines += [_event(event) for event in status["events"]]
    if status["rollback_to"]:
        lines.append(f"It can roll back to round {listing(status['rollback_to'])}.")
    return "\n".join(map(printable, lines)).rstrip()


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

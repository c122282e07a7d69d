"""A run's state and its events as sentences, for the terminal, the dashboard and alerts. This needs no PyTorch."""

import re
from typing import Any

from hedgerow.common.text import duration, printable

from .event_log import Event

# A part in brackets is left out if the event lacks a detail that it names.
_SENTENCES = {
    "started": "The run was started[ by {by}][, for {rounds} rounds with {clients} clients].",
    "resumed": "The run was resumed[ by {by}] after round {round}.[ It had ended {ended}.]",
    "stopped": "The run was stopped after round {round}[ by {signal}].",
    "failed": "The run failed after round {round}[: {reason}].",
    "finished": "The run finished after round {round}.",
    "diverged": "The run diverged, and ended after round {round}.",
    "rolled back": "The run was rolled back[ by {by}] from round {from_round} to round {round}.",
    "extended": "The run was extended[ by {by}] from {from_rounds} to {to_rounds} rounds.",
    "grew": "The federation grew from {from_clients} to {to_clients} clients after round {round}.",
    "set aside": "The code had changed, so the results were set aside[ by {by}] in {earlier_result}.",
    "started from a model": "The run took its first model from {source}.",
    "joined": "Client {client} joined[ from {address}].",
    "left": "Client {client} left[: {reason}].",
    "refused": "A connection[ of client {client}][ from {address}] was refused[: {reason}].",
    "enrolled": "[Client {client} was][{fleet:,} clients were] enrolled[ by {by}][, until {expires:.10}].",
    "revoked": "[Client {client} was][{fleet:,} clients were] revoked[ by {by}].",
    "renewed": "Client {client} renewed its credential[, until {expires:.10}].",
    "expiring": "The credential of {holder} ends at {expires:.16} UTC, and has not been renewed.",
    "omitted": "Too many to list[, of client {client}]:[ {joined} joins][ {left} departures][ {refused} refusals]"
    "[ {renewed} renewals].",
    "doubted": "Client {client} is doubted since round {round}: {reason}.",
    "cleared": "Client {client} is no longer doubted, in round {round}.",
    "quorum lost": "The quorum was lost at round {round}: {reason}.",
    "quorum regained": "The quorum was regained, in round {round}.",
    "score fell": "The score fell in round {round}: the {metric} is {value}, and had reached {best}.",
    "score recovered": "The score recovered in round {round}: the {metric} is {value}.",
}
_COMMON = ("time", "event", "format_version")


def sentence(event: Event) -> str:
    known = event | ({"fleet": len(event["clients"])} if isinstance(event.get("clients"), list) else {})

    def optional(part: re.Match[str]) -> str:
        return part[1] if known.keys() >= set(re.findall(r"{(\w+)", part[1])) else ""

    try:
        form = _SENTENCES[event["event"]] + "[ {omitted} more like this went unlisted before it.]"
        return printable(re.sub(r"\[(.*?)\]", optional, form).format_map(known))
    except (KeyError, ValueError):
        details = ", ".join(f"{key} {value}" for key, value in event.items() if key not in _COMMON)
        return printable(f"{event['event'].capitalize()}{': ' * bool(details)}{details}.")


def progress(status: dict[str, Any]) -> str:
    state, place = status["state"], f"round {status['round']} of {status['rounds']}"
    left = "" if status["seconds_left"] is None else f", with about {duration(status['seconds_left'])} left"
    silence = duration(status["silent_seconds"] or 0)
    onward = f"--resume goes on after round {status['checkpoint'] or 0}{left}."
    if state == "waiting" and status["reason"]:
        return f"Paused after {place}: {status['reason']}."
    if state == "waiting":
        return f"Waiting for clients after {place}: {status['connected']} of {status['clients']} are connected."
    if state == "stopped":
        return f"Stopped after {place}{f' ({status[key]})' if status[key := 'reason'] else ''}. {onward}"
    if state == "dead":
        return f"Dead after {place}: the server ended without a word, {silence} ago. {onward}"
    if state == "unresponsive":
        return f"Unresponsive after {place}: the server still holds the directory, and has been silent for {silence}."
    return f"Running: {place}{left}." if state == "running" else f"{state.capitalize()} after {place}."

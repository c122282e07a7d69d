"""What the command prints while it works."""

import logging
import sys
import time
from importlib.util import find_spec
from typing import Any

from hedgerow.common import terminal
from hedgerow.common.errors import InputError
from hedgerow.common.text import duration

log = logging.getLogger("hedgerow")
_CLEAR_LINE = "\r\x1b[K"


def show_log() -> None:
    terminal.show_log(_CLEAR_LINE if sys.stderr.isatty() else "")


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise InputError(f"{module} is not installed; install Hedgerow with its `{extra}` extra")


def require_server_python() -> None:
    if sys.version_info < (3, 11):
        raise InputError("Flower's server needs Python 3.11 or newer; on 3.10 Hedgerow runs as a client only")


def percent(share: float | None) -> str:
    return "not measured" if share is None else f"{share:.2%}"


class RoundProgress:
    """One line that updates in a terminal; a line now and then in a log."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.score = ""
        self.dropped: dict[int, str] = {}
        self.skipped: str | None = None
        self.first: tuple[int, float] | None = None
        self.shown_at = 0.0

    def __call__(self, record: dict[str, Any]) -> None:
        number, now = record["round"], time.monotonic()
        self._report_changes(record)
        if record.get("accuracy") is not None:
            self.score = f"  accuracy {percent(record['accuracy'])}"
        elif record.get("loss") is not None:
            self.score = f"  loss {record['loss']:.5g}"
        first_round, first_time = self.first = self.first or (number, now)
        live = sys.stderr.isatty()
        if number < self.rounds and now - self.shown_at < (0.1 if live else 5):
            return
        self.shown_at = now
        pace = (now - first_time) / (number - first_round) if number > first_round else record["seconds"]
        line = f"round {number}/{self.rounds}{self.score}  {duration(pace * (self.rounds - number))} left"
        print(_CLEAR_LINE * live + line, end="" if live and number < self.rounds else "\n", file=sys.stderr, flush=True)

    def _report_changes(self, record: dict[str, Any]) -> None:
        """A client that stays away is named once, not every round."""
        by_reason: dict[str, list[str]] = {}
        for client, reason in record["dropped"].items():
            if self.dropped.get(client) != reason:
                by_reason.setdefault(reason, []).append(str(client))
        for reason, clients in by_reason.items():
            log.warning("round %d: dropped client %s: %s", record["round"], ", ".join(clients), reason)
        if record["skipped"] not in (None, self.skipped):
            log.warning("round %d changed nothing: %s", record["round"], record["skipped"])
        self.dropped, self.skipped = record["dropped"], record["skipped"]


def _costs(totals: dict[str, Any]) -> str:
    return f"{totals['flops']:.3g} FLOPs, {totals['bytes_up']:.3g} bytes up and {totals['bytes_down']:.3g} down"


def headline(summary: dict[str, Any]) -> str:
    if summary["accuracy"] is None and summary["loss"] is not None:
        return f"Mean squared error {summary['loss']:.5g}"
    return f"Accuracy {percent(summary['accuracy'])}"


def _pooled(summary: dict[str, Any]) -> str:
    rows, accuracy = summary["scored_rows"], summary["accuracy"]
    line = f"The sites report this on {rows:,} held-out rows"
    if accuracy is not None:
        # Agresti and Coull's interval, which does not vanish at 100%.
        middle = (accuracy * rows + 2) / (rows + 4)
        line += f"; chance alone allows {200 * (middle * (1 - middle) / (rows + 4)) ** 0.5:.1f} points either way"
    if span := summary.get("without_one_site"):
        line += ". Without any one site it is " + " to ".join(
            f"{x:.5g}" if accuracy is None else percent(x) for x in span
        )
    return line + "."


def further_scores(scores: dict[str, Any]) -> list[str]:
    """The metrics that were asked for, and what the sites' reports say beside the headline."""
    metrics = [key for key in scores if key in ("auc", "balanced_accuracy") or ":" in key or "/" in key]
    values = (f"{key} {'not measured' if scores[key] is None else format(scores[key], '.4g')}" for key in metrics)
    lines = [f"Also: {', '.join(values)}."] if metrics else []
    if scores.get("worst_site") is not None:
        key, show = ("loss", "{:.5g}".format) if scores["accuracy_worst"] is None else ("accuracy", percent)
        figures = {
            "pooled": "pooled",
            "median": "at the median site",
            "worst": f"at the worst, site {scores['worst_site']}",
        }
        told = [
            f"{show(value)} {text}" for view, text in figures.items() if (value := scores[f"{key}_{view}"]) is not None
        ]
        lines.append(
            f"The {key} is {', '.join(told)}. Clients report these themselves, and the server cannot check them."
        )
    return lines + [f"Doubt site {site}: {why}." for site, why in list(scores.get("doubted_sites", {}).items())[:10]]


def _is_scored(summary: dict[str, Any]) -> bool:
    return summary["accuracy"] is not None or summary["loss"] is not None


def _privacy(summary: dict[str, Any]) -> list[str]:
    delta = f"at delta = {summary['delta']:g}"
    if summary["epsilon"] is None:
        lines = [
            f"The model has no epsilon: {'; '.join(summary['no_epsilon'])}.",
            f"The noisy updates alone cost each client at most epsilon = {summary['epsilon_of_updates']:.3g}, {delta}.",
        ]
    else:
        lines = [f"This model cost each client at most epsilon = {summary['epsilon']:.3g}, {delta}."]
    if _is_scored(summary):
        return [*lines, "Epsilon does not cover the samples that the score comes from."]
    return [*lines, "Private clients keep their scores, unless their operators pass --reveal-scores."]


def describe(summary: dict[str, Any]) -> str:
    result = headline(summary)
    lines = [f"{result} after {summary['rounds']} rounds, at {1000 * summary['seconds_per_round']:,.1f} ms a round."]
    if summary.get("scored_rows"):
        lines.append(_pooled(summary))
    if (scored := summary.get("scored_round") or summary["rounds"]) < summary["rounds"]:
        lines.append(f"That is the score of the model of round {scored}, and not of the saved one.")
    if summary.get("seen_before") and _is_scored(summary):
        lines.append("That is no held-out score: the model that the run started from may have trained on those rows.")
    lines += further_scores(summary)
    if "epsilon" in summary:
        lines += _privacy(summary)
    if summary.get("defended") is False:
        lines.append("This federation had no defence: one client could have steered the model.")
    if points := summary.get("accuracy_percentiles"):
        spread = ", ".join(f"{point}th {percent(share)}" for point, share in points.items())
        lines.append(f"By device: mean {percent(summary['accuracy_by_device'])}; percentiles {spread}.")
    if "backdoor_success" in summary:
        lines.append(f"The backdoor succeeds on {percent(summary['backdoor_success'])} of its test inputs.")
    if "flops" in summary:
        lines.append(f"The clients spent {_costs(summary)}.")
    if "target" in summary:
        target = summary["target"]
        spent = f", after {_costs(target)}" if target and "flops" in target else ""
        lines.append(
            f"The target was reached in round {target['round']}{spent}." if target else "The target was missed."
        )
    if summary["diverged"]:
        lines.append("The model diverged: no client can compute a finite update, so the run ended early.")
    honest = f"{summary['honest_kept']:.1f} of {summary['honest_drawn']:.4g}"
    if summary["attackers"]:
        attackers = f"{summary['attackers_kept']:.1f} of {summary['attackers_drawn']:.4g}"
        lines.append(f"In an average round the rule kept {attackers} attackers and {honest} honest clients.")
    elif summary["honest_kept"]:
        lines.append(f"In an average round the rule kept {honest} clients; none was set to attack.")
    if summary["dropped_replies"] or summary["skipped_rounds"]:
        lines.append(
            f"{summary['dropped_replies']} replies were missing or dropped, and {summary['skipped_rounds']} rounds "
            "changed nothing; metrics.jsonl says why."
        )
    return "\n".join(lines)

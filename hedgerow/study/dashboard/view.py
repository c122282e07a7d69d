"""A run as it stands now, as a report's document: one for the whole run, and one for each client."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.runs.client_scores import CLIENTS, read_table
from hedgerow.runs.event_log import Event, clients_of, read_log, timestamp
from hedgerow.runs.records import CONFIG, read_config, read_summary
from hedgerow.runs.standing import ALERTS
from hedgerow.runs.status import read_status
from hedgerow.runs.wording import progress, sentence
from hedgerow.study.report.document import Document, Note, Part, Section
from hedgerow.study.report.tables import Cell, Table

from .history import History, rounds_of_client, thinned
from .parts import Curves, Headlines, Marked

Site = dict[str, Any]

CLIENTS_SHOWN, EVENTS_SHOWN, ROUNDS_SHOWN = 50, 30, 300
_FRESH_SECONDS = 0.5
# Sites are listed in this order, with the doubted first.
_SITE_TONES = {"dropped": "bad", "slow": "warn", "disconnected": "warn", "revoked": "", "connected": "good"}
_RUN_TONES = {"running": "good", "finished": "good", "waiting": "warn", "stopped": "warn"}


class NoSuchClientError(Exception):
    pass


class View:
    """For one thread at a time."""

    def __init__(self, run: Path, revoked_in: Callable[[Path], list[int] | None] = lambda folder: None) -> None:
        self.run, self._revoked_in, self._history = run, revoked_in, History(run)
        self._names: list[str] = []
        self._read_at = -np.inf
        self.pages = 1
        """Of the last table of clients."""

    def _refresh(self) -> None:
        if time.monotonic() - self._read_at < _FRESH_SECONDS:
            return
        self.status, self.events = read_status(self.run, self._revoked_in), read_log(self.run)
        self._sites: dict[int, Site] = {site["id"]: site for site in self.status["sites"]}
        if not self._names and (self.run / CLIENTS / "trained.npz").exists():
            self._names = read_table(self.run, "trained")["name"].tolist()
        self._read_at = time.monotonic()

    def overview(self, search: str = "", page: int = 1) -> Document:
        self._refresh()
        self._history.catch_up()
        points = {key: self._history.points(key) for key in ("accuracy", "accuracy_worst", "loss", "train_loss")}
        accuracy = {"overall": points["accuracy"], "worst client": points["accuracy_worst"]}
        losses = {"held out": points["loss"], "training": points["train_loss"]}
        curves = _curves("Accuracy", accuracy, "%") + _curves("Loss", losses)
        answers = [self._learning(points), self._attendance(), self._doubts(), self._privacy()]
        return self._document(
            self.run.resolve().name,
            Section("Now", [Headlines(["question", "answer", "remark"], answers)]),
            Section("Learning", curves or [Note("No round has a score yet.")]),
            Section("Clients", self._clients(search, page)),
            Section("Events", _events(self.events, f"hedgerow log {self.run}")),
        )

    def client(self, client: int) -> Document:
        self._refresh()
        if not 0 <= client < self.status["clients"]:
            raise NoSuchClientError(f"This run has clients 0 to {self.status['clients'] - 1}.")
        site, rounds = self._site(client), rounds_of_client(self.run, client, ROUNDS_SHOWN)

        def line(key: str) -> np.ndarray:
            return np.array([(own["round"], own[key]) for own in rounds if own.get(key) is not None]).reshape(-1, 2)

        curves = _curves("Trust, where 1 is an equal share", {"trust": line("trust")})
        curves += _curves("Length of its update, where 1 is the median", {"length": line("length")})
        curves += _curves("Its own accuracy", {"accuracy": line("accuracy")}, "%")
        curves += [] if len(line("accuracy")) else _curves("Its own loss", {"loss": line("loss")})
        answers = [
            ["State", _state(site), _sentences(site["reason"])],
            ["Doubt", Marked("Doubted", "bad") if site["doubt"] else Marked("None", "good"), _sentences(site["doubt"])],
        ]
        remarks = [[own["round"], own["remark"]] for own in reversed(rounds) if own["remark"]][:EVENTS_SHOWN]
        events = [event for event in self.events if client in clients_of(event)]
        return self._document(
            f"Client {self._label(client)}",
            Section("Now", [Headlines(["question", "answer", "remark"], answers)]),
            Section("Its last rounds", curves or [Note("It has been in no round of late.")]),
            Section("Events", _events(events, f"hedgerow log {self.run} --client {client}")),
            *([Section("Rounds with a remark", [Table(["round", "remark"], remarks, "remarks")])] if remarks else []),
        )

    def banner(self) -> tuple[Marked, str, float]:
        """The run's state, the rest of the sentence about it, and the share of its rounds that are done."""
        state, done = self.status["state"], self.status["round"] / self.status["rounds"]
        rest = progress(self.status).removeprefix(state.capitalize()).lstrip(": ")
        return Marked(state, _RUN_TONES.get(state, "bad")), rest, done

    def _document(self, title: str, *sections: Section) -> Document:
        status = self.status
        warnings = [sentence(event) for event in (status["quorum_lost"], status["score_fell"]) if event]
        if status["skipped"] and not status["quorum_lost"]:
            warnings.append(f"The last round changed nothing: {status['skipped']}.")
        if ends := status["expiring"]:
            first = min(ends, key=ends.get)
            more = f" {len(ends) - 1} more are near their end." if len(ends) > 1 else ""
            warnings.append(f"The credential of {first} ends at {timestamp(ends[first])[:16]} UTC.{more}")
        return Document(title, list(sections), warnings, finished=int(status["state"] == "finished"), runs=1)

    def _learning(self, points: Mapping[str, np.ndarray]) -> list[Cell]:
        names = {"accuracy": "Accuracy", "loss": "Loss", "train_loss": "Training loss"}
        if not (key := next((key for key in names if len(points[key])), None)):
            return ["Score", "None yet", "No round has been scored."]
        (then, before), (now, value) = points[key][(len(points[key]) - 1) * 3 // 4], points[key][-1]
        is_share = key == "accuracy"
        change = f"{100 * abs(value - before):.1f} points" if is_share else f"{abs(value - before):.3g}"
        trend = "Level" if value == before else f"{'Up' if value > before else 'Down'} {change}"
        remark = f"{trend} since round {then:,.0f}." if then < now else f"In round {now:,.0f}."
        answer = Marked(f"{value:.1%}" if is_share else f"{value:.4g}", "bad" if self.status["score_fell"] else "")
        return [names[key], answer, remark]

    def _attendance(self) -> list[Cell]:
        states = Counter(site["state"] for site in self._sites.values())
        trouble = [state for state in _SITE_TONES if state != "connected" and states[state]]
        remark = ", ".join(f"{states[state]:,} {state}" for state in trouble) or "None is slow or refused"
        clients, connected = self.status["clients"], self.status["connected"]
        if connected is None:
            return ["Clients", f"{clients:,}", f"{remark}."]
        tone = "bad" if self.status["quorum_lost"] else "warn" if {*trouble} - {"revoked"} else ""
        return ["Connected", Marked(f"{connected:,} of {clients:,}", tone), f"{remark}."]

    def _doubts(self) -> list[Cell]:
        doubted = [site for site in self._sites.values() if _is_doubted(site)]
        if not doubted:
            return ["Doubted", Marked("Nobody", "good"), "No client stands out."]
        if len(doubted) == 1:
            client, why = doubted[0]["id"], doubted[0]["doubt"].partition(": ")[2].partition(";")[0]
            return ["Doubted", Marked(f"Client {client}", "bad", client), _sentences(why)]
        return ["Doubted", Marked(f"{len(doubted):,} clients", "bad"), "The table lists them first, with the reasons."]

    def _privacy(self) -> list[Cell]:
        config = read_config(self.run) if (self.run / CONFIG).exists() else None
        if not config:
            return ["Privacy spent", "None yet", "The run has not begun."]
        if not config.privacy_noise:
            return ["Privacy spent", "No bound", "The server asks for no noise."]
        if not (stated := read_summary(self.run)) or "epsilon" not in stated:
            from hedgerow.server.privacy import spent_so_far

            stated = spent_so_far(self.run, config)
        if stated["epsilon"] is None:
            remark = f"The updates cost ε = {stated['epsilon_of_updates']:.3g}, but {'; '.join(stated['no_epsilon'])}."
            return ["Privacy spent", Marked("No bound", "warn"), remark]
        return [
            "Privacy spent",
            f"ε = {stated['epsilon']:.3g}",
            f"At most, for each client, at δ = {stated['delta']:g}.",
        ]

    def _clients(self, search: str, page: int) -> list[Part]:
        wanted, clients = search.strip().casefold(), range(self.status["clients"])
        order = {state: place for place, state in enumerate(list(_SITE_TONES)[:-1], 1)}
        rank = {c: 0 if _is_doubted(site) else order.get(site["state"], 9) for c, site in self._sites.items()}
        found = [c for c in clients if wanted in self._label(c).casefold()] if wanted else clients
        found = sorted(found, key=lambda client: (str(client) != wanted, rank.get(client, 10)))
        self.pages = max(-(-len(found) // CLIENTS_SHOWN), 1)
        first, rows = (min(page, self.pages) - 1) * CLIENTS_SHOWN, []
        for site in map(self._site, found[first : first + CLIENTS_SHOWN]):
            notes = site["reason"], site["doubt"], self.status.get("doubted_sites", {}).get(str(site["id"]))
            figures = _figure(site, "trust", "{:.2f}"), _figure(site, "accuracy", "{:.1%}")
            label, reply = (
                Marked(self._label(site["id"]), client=site["id"]),
                _figure(site, "reply_seconds", "{:.2f} s"),
            )
            rows.append([label, _state(site), *figures, reply, Marked(_sentences(*notes), "bad" * _is_doubted(site))])
        if not rows:
            return [Note("No client matches.")]
        caption = f"{first + 1:,} to {first + len(rows):,} of {len(found):,}, with those in trouble first. " * (
            self.pages > 1
        )
        header = ["client", "state", "trust", "accuracy", "reply", "remarks"]
        return [Table(header, rows, "clients", f"{caption}A trust of 1 is an equal share of the rule's weight.")]

    def _site(self, client: int) -> Site:
        """Of very many clients, the status lists only those of the last rounds."""
        return self._sites.get(client) or {"id": client, "state": "unseen", "reason": None, "doubt": None}

    def _label(self, client: int) -> str:
        return f"{client} {self._names[client][:100]}" if client < len(self._names) else str(client)


def _is_doubted(site: Site) -> bool:
    return bool(site["doubt"]) and site["state"] != "revoked"


def _sentences(*texts: str | None) -> str:
    return " ".join(f"{text[0].upper()}{text[1:]}." for text in texts if text)


def _state(site: Site) -> Marked:
    return Marked(site["state"], _SITE_TONES.get(site["state"], ""))


def _figure(site: Site, key: str, form: str) -> str:
    return "" if site.get(key) is None else form.format(site[key])


def _curves(caption: str, lines: Mapping[str, np.ndarray], unit: str = "") -> list[Part]:
    scale = 100 if unit == "%" else 1
    rows = [[name, number, scale * value] for name, own in lines.items() for number, value in thinned(own).tolist()]
    return [Curves(["line", "round", "value"], rows, caption=caption, unit=unit)] if rows else []


def _events(events: Sequence[Event], command: str) -> list[Part]:
    rows = [
        [event["time"][:19].replace("T", " "), Marked(sentence(event), "bad" * (event["event"] in ALERTS))]
        for event in reversed(events[-EVENTS_SHOWN:])
    ]
    caption = f"The last {len(rows)} of {len(events):,}. `{command}` prints them all." * (len(rows) < len(events))
    return [Table(["time (UTC)", "event"], rows, "events", caption)] if rows else [Note("The log has none.")]

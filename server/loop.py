"""The one round loop behind every engine and every algorithm."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from hedgerow.algorithms import Algorithm, make_algorithm
from hedgerow.attacks import make_attack
from hedgerow.common.attributes import plugin_defines
from hedgerow.common.errors import HedgerowError, InputError, listing
from hedgerow.experiment.config import Config
from hedgerow.experiment.migrations import as_first_read
from hedgerow.experiment.plan import Plan
from hedgerow.observers import Callback, Observer, RecordWriter, make_observers
from hedgerow.runs.event_log import timestamp
from hedgerow.runs.provenance import attack_as_run
from hedgerow.runs.run_directory import RunDirectory, open_run
from hedgerow.server.checkpointing import Checkpointer
from hedgerow.server.chronicle import Chronicle
from hedgerow.server.planning import make_plan
from hedgerow.server.privacy import PrivacyAccount
from hedgerow.server.pulse import Pulse
from hedgerow.server.rounds import FederatedRounds, Federation
from hedgerow.server.secret_seed import keep_secret, secret_for
from hedgerow.server.seen_rows import seen_before
from hedgerow.server.site_scores import combined, on_unseen_rows
from hedgerow.server.starting_model import take_start
from hedgerow.server.stopping import Stopped, StopSignals

log = logging.getLogger(__name__)

OnRound = Callable[[dict[str, Any]], None]


class RoundLoop:
    def __init__(self, plan: Plan, directory: RunDirectory, on_round: OnRound, signals: StopSignals) -> None:
        self.plan, self.directory, self.signals = plan, directory, signals
        algorithm = make_algorithm(plan.config.algorithm)
        take_start(plan, directory)
        _announce_schedule(algorithm, plan.config, directory)
        self.solver = FederatedRounds(plan, algorithm) if algorithm.aggregates else algorithm.solver(plan)
        self.evaluator = algorithm.evaluator(plan, directory) if plan.config.evaluation == "server" else None
        self.checkpointer = Checkpointer(solver=self.solver, directory=directory)
        self.statistics = self.checkpointer.resume()
        is_new = not (self.statistics.rounds or directory.summary)
        if is_new and not self.evaluator and plan.attack and plugin_defines(type(plan.attack), "goal_metrics"):
            raise InputError(f"only the server calls {plan.attack.name}.goal_metrics; set evaluation = server")
        self.privacy = PrivacyAccount(plan, directory)
        self.chronicle = Chronicle(plan=plan, directory=directory, statistics=self.statistics)
        self.pulse = Pulse(directory.path, plan.config, self.statistics, self.chronicle.on_beat)
        # A round is on disk before anyone hears of it, and is checkpointed only once all have.
        others = [self.chronicle, *make_observers(plan.config.observers)]
        self.observers: list[Observer] = [RecordWriter(), *others, Callback(function=on_round), self.checkpointer]

    @property
    def finished(self) -> bool:
        config, totals = self.plan.config, self.statistics
        return totals.rounds >= config.rounds or totals.diverged or (config.stop_at_target and bool(totals.target))

    def run(self, federation: Federation) -> dict[str, Any]:
        """Train to the end and return the summary. If it stops sooner, the last whole round is saved."""
        with self.running(federation):
            while not self.finished:
                self.play_round(federation)
        return self.directory.summary or {}

    @contextmanager
    def running(self, federation: Federation) -> Iterator[None]:
        """The caller plays the rounds inside."""
        self.pulse.presence = federation.presence
        with ExitStack() as stack:
            for observer in self.observers:
                observer.open(self.plan, self.directory)
                stack.callback(observer.close)
            # The end is logged while the observers can still hear of it.
            stack.push(self.chronicle)
            with self.signals.welcome():
                federation.prepare()
            for observer in self.observers:
                observer.begin(self.plan, self.directory)
            keep_secret(self.plan, self.directory.path)
            yield
            summary = self.statistics.summary(self.plan) | self.privacy.summary() | seen_before(self.directory.path)
            # The summary marks the run as finished, so it is written last.
            for observer in reversed(self.observers):
                observer.end(summary)

    def play_round(self, federation: Federation, seconds_ahead: float = 0.0) -> None:
        """`seconds_ahead` were spent on this round before the call."""
        number, started = self.statistics.rounds + 1, time.perf_counter() - seconds_ahead
        self.privacy.spend()
        played = self.solver.play(number, federation, self.abandonable)
        record = self.statistics.count(self.plan, played, time.perf_counter() - started)
        if (self.plan.config.evaluates(number) or self.finished) and (scores := self._evaluate(number, federation)):
            record |= self.statistics.note(self.plan, scores)
        record["time"] = timestamp()
        for observer in self.observers:
            observer.on_round(record)

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        try:
            with self.signals.welcome():
                yield
        except (Stopped, HedgerowError):
            self.checkpointer.save()
            raise

    def _evaluate(self, number: int, federation: Federation) -> dict[str, Any]:
        """Nothing if too few clients gave a score. The last one then stands, and says which round it is from."""
        if self.evaluator and not self.plan.config.natural:
            return self.evaluator.evaluate(self.solver.values, number)
        # This can be slow. The round is not recorded yet, so a stop here resumes from the last checkpoint.
        with self.signals.welcome():
            if self.evaluator:
                return self.evaluator.evaluate(self.solver.values, number)
            if not (reports := federation.evaluate(number, self.solver.values)):
                return {}
        scores = combined(reports, self.plan) | {"scored_round": number}
        if self.plan.config.wait_for < 1:
            scores["unscored_sites"] = unscored = sorted({*range(self.plan.config.clients)} - reports.keys())
            if unscored and self.finished:
                log.warning("The final score leaves out clients %s, which gave none in time.", listing(unscored))
        last_held_out = self.plan.config.hold_out_rounds
        return on_unseen_rows(scores, self.statistics.scores, last_held_out) if last_held_out else scores


def _announce_schedule(algorithm: Algorithm, config: Config, directory: RunDirectory) -> None:
    """Adding rounds stretches a schedule that depends on their number, and the rounds so far followed the old one."""
    before, last = config.model_copy(update={"rounds": directory.planned_rounds}), directory.resumed_after
    if before.rounds < config.rounds and config.hold_out_rounds and config.hold_out_rounds <= last:
        log.warning(
            "The sites have trained on their held-out rows since round %d, so the added rounds cannot raise the "
            "reported score.",
            config.hold_out_rounds,
        )
    if last and (old := algorithm.server_rate(before, last)) != algorithm.server_rate(config, last):
        log.warning(
            "%s's server rate depends on rounds, so it moves from %.3g to %.3g, and the result is not that of a run "
            "that was %d rounds from the start.",
            *(algorithm.name, old, algorithm.server_rate(config, last + 1), config.rounds),
        )


def _keep_stored_attack(plan: Plan, run: Path) -> None:
    """The attacks whose spelling has changed choose at the wiretap, so the clients need not be told."""
    if plan.attack and (spec := attack_as_run(run, plan.config.attack)) != plan.config.attack:
        log.warning("%s keeps the attack that it began with, which is now spelt %s.", run, spec)
        plan.adversary = replace(plan.adversary, attack=make_attack(spec))


@contextmanager
def round_loop(
    config: Config,
    out: Path | None,
    resume: bool,
    on_round: OnRound,
    *,
    deployed: bool = False,
    signals: StopSignals | None = None,
) -> Iterator[RoundLoop]:
    """A checked plan and a held run directory, ready for a federation. Runs in one process share their `signals`."""
    if config.threads:
        torch.set_num_threads(config.threads)
    secret = secret_for(config, out if resume else None) if deployed else None
    plan = make_plan(as_first_read(config, out) if resume else config, deployed=deployed, secret=secret)
    notes, schema = plan.dataset.notes(), plan.dataset.schema_text()
    listening = nullcontext(signals) if signals else StopSignals()
    with open_run(out, plan.config, notes, resume=resume, schema=schema) as directory, listening as signals:
        try:
            with signals.welcome():
                _keep_stored_attack(plan, directory.path)
                loop = RoundLoop(plan, directory, on_round, signals)
            # NumPy's BLAS has threads of its own, which spin after each small product and starve PyTorch's.
            own_pools = ThreadpoolController().select(threading_layer="pthreads")
            with own_pools.limit(limits=1), ExitStack() as alive:
                for sign_of_life in () if directory.summary else (loop.chronicle, loop.pulse):
                    alive.enter_context(sign_of_life)
                yield loop
        except Stopped as stop:
            stop.advice = f"To continue, run the same command with --resume --out {shlex.quote(str(directory.path))}"
            raise

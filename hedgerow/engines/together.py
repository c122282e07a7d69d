"""Several runs advancing round by round in one process, with their clients trained as one batch.

Runs that differ only in their rule or attack draw the same batches and dropout masks, so a GPU can take each local step
for all of their models at once. The attack, the rule and the record stay each run's own.
"""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch

from hedgerow.algorithms.fedavg import FedAvg, FedSGD
from hedgerow.attacks.label_flip import LabelFlip
from hedgerow.attacks.sign_flip import SignFlip
from hedgerow.client.client import Client
from hedgerow.experiment.config import Config
from hedgerow.experiment.participation import drawn
from hedgerow.server.loop import RoundLoop, round_loop
from hedgerow.server.stopping import StopSignals

from .local import LocalFederation

log = logging.getLogger(__name__)

# These change training in the same way for every model, and do nothing else.
_SHARED_ATTACKS = (LabelFlip, SignFlip)


def shared_training(config: Config) -> Hashable | None:
    """Equal for runs that gain from advancing together, and None for one that must have its own process."""
    # A plugin or an observer may keep state in its module, which the runs would share.
    alone = config.plugins or config.observers or config.engine != "local" or config.natural
    # A round that closes early trains only the clients who are free.
    alone = alone or config.wait_for < 1
    # Clients that are trained ahead would pass by their stages.
    staged = config.privacy_noise or config.stages or config.compression != "none"
    if alone or staged or config.algorithm not in (FedAvg.name, FedSGD.name):
        return None
    return config.training, config.device, config.threads, config.learning_rate, config.decay, config.decay_after


class _Run:
    def __init__(self, loop: RoundLoop, federation: LocalFederation) -> None:
        self.loop, self.federation, self.plan = loop, federation, loop.plan
        # A rule's trusted samples are taken out of the clients' data, so equal settings do not make equal shares.
        shares = [np.asarray(federation.rows[client]) for client in range(self.plan.config.clients)]
        self._task = hashlib.sha256(b"|".join(map(bytes, shares))).digest(), self.plan.state.constants_digest

    @property
    def next_round(self) -> int:
        return self.loop.statistics.rounds + 1

    def cohorts(self) -> Iterator[tuple[Hashable, Client, tuple[int, ...]]]:
        """Those of the next round that can be trained ahead: what another run's must equal, and the members."""
        plan, number = self.plan, self.next_round
        if plan.layout.trained < plan.layout.size or plan.state.watched:
            return
        clients = drawn(plan.config, number)
        attackers = tuple(plan.adversary.attacking(number, clients))
        if honest := tuple(client for client in clients if client not in attackers):
            yield self._task, self.federation.honest, honest
        if attackers and type(plan.attack) in _SHARED_ATTACKS:
            yield (self._task, repr(plan.attack)), self.federation.byzantine, attackers


def run_together(configs: Mapping[Path, Config]) -> None:
    """Run or resume each in its directory. All have the same `shared_training`. One that fails is left unfinished."""
    with StopSignals() as signals, ExitStack() as stack:
        lives = [stack.enter_context(closing(_life(config, out, signals))) for out, config in configs.items()]
        runs = {run: life for life in lives if (run := next(life, None))}
        while runs:
            # Resumed runs may have stopped in different rounds, and those behind catch up first.
            number = min(run.next_round for run in runs)
            due, started = [run for run in runs if run.next_round == number], time.perf_counter()
            _train_ahead(due, number)
            share = (time.perf_counter() - started) / len(due)
            for run in due:
                try:
                    runs[run].send(share)
                except StopIteration:
                    del runs[run]


def _life(config: Config, out: Path, signals: StopSignals) -> Generator[_Run, float, None]:
    """Pauses before each round, and is sent the seconds that were spent on it ahead."""
    try:
        with round_loop(config, out, True, lambda record: None, signals=signals) as loop:
            if loop.directory.summary:
                return
            run = _Run(loop, LocalFederation(loop.plan))
            with loop.running(run.federation):
                while not loop.finished:
                    try:
                        seconds = yield run
                    except GeneratorExit:
                        loop.checkpointer.save()
                        # So that its status names the signal, if that is why the others stopped.
                        signals.check()
                        raise
                    loop.play_round(run.federation, seconds)
    except Exception:  # A user's model can raise anything.
        log.debug("%s failed beside other runs", out, exc_info=True)


def _train_ahead(runs: Sequence[_Run], number: int) -> None:
    alike: dict[tuple[Hashable, tuple[int, ...]], list[tuple[_Run, Client]]] = defaultdict(list)
    for run in runs:
        for task, cohort, members in run.cohorts():
            alike[task, members].append((run, cohort))
    for (_, members), sharing in alike.items():
        (first, cohort), waiting = sharing[0], [run for run, _ in sharing]
        first.federation.seat(cohort, members)
        # A run that is left over trains its own clients, as it would alone.
        while len(batch := waiting[: cohort.models_at_once]) > 1:
            weights = torch.stack([run.loop.solver.values.weights for run in batch])
            updates, losses = cohort.train_models(weights, number, first.plan.config.rate(number))
            for place, run in enumerate(batch):
                run.federation.trained_ahead[members] = updates[:, place], losses[:, place]
            del waiting[: len(batch)]
    if runs[0].plan.device.type == "cuda":
        # The first rule would wait anyway, and its run would be charged with everyone's training.
        torch.cuda.synchronize(runs[0].plan.device)

"""Which rounds' checkpoints a run keeps to roll back to."""

import logging
import math
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from hedgerow.common.files import write_atomically, writing
from hedgerow.experiment.plan import Plan
from hedgerow.runs.checkpoint import Checkpoint
from hedgerow.runs.kept_checkpoints import DEFAULT_COUNT, kept_path, kept_rounds, surplus

log = logging.getLogger(__name__)

_WRITES_IN_A_SIMULATION = 10


class CheckpointKeeper:
    def __init__(self, plan: Plan, run: Path) -> None:
        config, self.run = plan.config, run
        self.count = DEFAULT_COUNT if config.keep_checkpoints is None else config.keep_checkpoints
        self.budget, self.last_round = config.keep_megabytes * 1e6, config.rounds
        # A real federation's rounds cannot be had again. A simulation's can, and may take less time than a write.
        sparse = config.evaluate_every * math.ceil(config.rounds / config.evaluate_every / _WRITES_IN_A_SIMULATION)
        self.every = 1 if plan.deployed or not config.checkpoint_seconds else sparse
        # What a round moves anyway: the model to each client, and an update back.
        self.traffic = 8 * plan.layout.size * config.per_round if plan.deployed and config.checkpoint_seconds else 0
        self.sizes = {number: kept_path(run, number).stat().st_size for number in kept_rounds(run)}
        self._writer = ThreadPoolExecutor(1) if plan.deployed else None
        self._writing: Future[None] | None = None

    def wants(self, number: int, *, resumed: bool = False) -> bool:
        """The last round is in the run's own checkpoint."""
        self.wait()
        due = resumed or number % self.every == 0
        return bool(self.count) and due and 0 < number < self.last_round and number not in self.sizes

    def keep(self, number: int, checkpoint: Checkpoint) -> None:
        """A real server writes it while its clients train, when it has nothing else to do."""
        if self._writer:
            self._writing = self._writer.submit(self._write, number, checkpoint.snapshot())
        else:
            self._write(number, checkpoint)

    def wait(self) -> None:
        """For the last write, whose failure is raised here."""
        last, self._writing = self._writing, None
        if last:
            last.result()

    def _write(self, number: int, checkpoint: Checkpoint) -> None:
        content = checkpoint.content()
        if len(content) > self.budget:
            log.warning(
                "A checkpoint takes %.3g MB, which is more than keep_megabytes, so no more are kept to roll back to.",
                len(content) / 1e6,
            )
            self.count = 0
            return
        self.sizes[number] = len(content)
        if self.traffic:
            # With a memory of each client, a checkpoint is large beside a round, and so is kept less often.
            self.every = math.ceil(len(content) / max(self.traffic / 4, 2**20))
        with writing(self.run):
            for unwanted in surplus(self.sizes, self.count, self.budget):
                kept_path(self.run, unwanted).unlink(missing_ok=True)
                del self.sizes[unwanted]
        # No round waits for the disk. The checksum finds one that a power cut has spoilt.
        write_atomically(kept_path(self.run, number), content, private=checkpoint.is_private, durable=False)

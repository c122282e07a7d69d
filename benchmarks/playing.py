"""Playing rounds one at a time. This also runs against an earlier release."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from hedgerow.engines.local import LocalFederation
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan
from hedgerow.experiment.sources import read_source
from hedgerow.server.loop import round_loop

Work = Callable[[], object]


@contextmanager
def our_round(preset: str | None, **settings: object) -> Iterator[tuple[Plan, Work]]:
    """Everything that a run does in a round but evaluate: batches, training, attack, screening, rule and record."""
    never = dict.fromkeys(["rounds", "evaluate_every", "checkpoint_seconds"], 10**6)
    config = Config.of((read_source(preset) if preset else {}) | never | settings)
    with TemporaryDirectory() as folder, round_loop(config, Path(folder), False, lambda record: None) as loop:
        federation = LocalFederation(loop.plan)
        for observer in loop.observers:
            observer.open(loop.plan, loop.directory)
            observer.begin(loop.plan, loop.directory)
        yield loop.plan, lambda: loop.play_round(federation)

"""The federations of each suite. A change to them, to their data or to the attacks needs a new version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hedgerow.experiment.config import Config
from hedgerow.tasks import PARTITIONS

# As in a Flower app, each client makes one pass over its data and reports how many samples it has.
_SHARED = {"local_epochs": 1, "weighted": True, "attack": "absent", "device": "cpu", "threads": 1}


@dataclass(frozen=True)
class Federation:
    name: str
    dataset: str
    partition: str
    clients: int
    byzantine: int
    rounds: int
    budget: int
    """For the search. The cheaper federations get more."""
    training: Mapping[str, Any]

    def config(self, defence: Mapping[str, Any]) -> Config:
        own = {key: getattr(self, key) for key in ("dataset", "partition", "clients", "byzantine", "rounds")}
        return Config.of({**_SHARED, "evaluate_every": self.rounds, **own, **self.training, **defence})

    @property
    def iid(self) -> bool:
        return not PARTITIONS.build(self.partition).needs_classes


class Suite(NamedTuple):
    version: int
    federations: Sequence[Federation]


def _rate(rate: float, **others: Any) -> dict[str, Any]:
    return {"learning_rate": rate, **others}


_DIGITS, _PICTURES = "smudged-digits:samples=1400", "smudged-digits:samples=800,convolutional=true"
_FEDSGD = _rate(0.3, algorithm="fedsgd", local_epochs=0, decay_after=[400])
# Each run would take longer to import vmap than to train.
_TABLE = {"batching": "loop"}
_RARE = _rate(0.1, **_TABLE, class_weights=["balanced"], metrics=["balanced_accuracy"])
# The first clients are the faulty ones, so the order of the sizes says whether a large one is among them.
_EVERYDAY = [
    Federation("three-equal", "smudged-digits:samples=900", "iid", 3, 1, 20, 12, _rate(0.2)),
    Federation("one-giant", _DIGITS, "sizes:of=3/1/2/4/60", 5, 1, 5, 24, _rate(0.2)),
    Federation("skewed-giant", "blobs:samples=1600", "sizes:of=6/1/3/10/20/60,alpha=0.5", 6, 1, 15, 12, _rate(0.2)),
    Federation("largest-faulty", "blobs:samples=1600", "sizes:of=10/1/2/3/4/6/8", 7, 1, 20, 12, _rate(0.2)),
    Federation("seven-skewed", _DIGITS, "dirichlet:alpha=0.5", 7, 2, 30, 12, _rate(0.2)),
    Federation("many-faulty", "blobs", "dirichlet:alpha=0.5", 20, 8, 40, 8, _rate(0.3)),
    Federation("very-skewed", _DIGITS, "dirichlet:alpha=0.1", 20, 5, 100, 8, _rate(0.2)),
    Federation("long-fedsgd", "blobs", "dirichlet:alpha=0.3", 10, 2, 500, 6, _FEDSGD),
    Federation(
        "sampled", "blobs:samples=5000", "dirichlet:alpha=0.3", 100, 15, 60, 8, _rate(0.3, clients_per_round=20)
    ),
    Federation("rare-events", "rare-events", "sizes:of=3/1/2/5/9", 5, 1, 10, 12, _RARE),
    Federation("regression", "curve:samples=1440", "sizes:of=4/2/1/2/3/6/8/10", 8, 2, 20, 8, _rate(0.05, **_TABLE)),
    Federation("convolutional", _PICTURES, "sizes:of=2/1/2/3,alpha=1", 4, 1, 10, 8, _rate(0.3)),
]
SUITES = {"everyday": Suite(1, _EVERYDAY)}

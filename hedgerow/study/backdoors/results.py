"""What `scan`, `trace` and `repair` return."""

from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from .subject import Client

FORMAT_VERSION = 1


class _Result:
    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"format_version": FORMAT_VERSION} | _plain(self)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {own.name: _plain(getattr(value, own.name)) for own in fields(value) if own.repr}
    if isinstance(value, list):
        return list(map(_plain, value))
    return round(value, 4) if isinstance(value, float) else str(value) if isinstance(value, Path) else value


@dataclass(frozen=True)
class Finding:
    """A pattern that turns other classes' inputs into one class."""

    target: Client
    """The class."""
    suspects: list[Client]
    """The clients whose updates it works through."""
    success: float
    """The share of trusted inputs of other classes that it turns, among those that it was not fitted on."""
    success_without: float
    """The same, once the suspected part of the weights is gone."""
    largest: list[str]
    """Where the pattern is strongest: a table's features, or places in an array, each with its change."""
    pattern: Tensor = field(repr=False)
    """It is added to an input as the model takes it. It works as the true trigger does, but need not look like it."""


@dataclass(frozen=True)
class Scan(_Result):
    """What `scan` found."""

    classes: list[Client]
    """Those that seem to have a backdoor. An empty list does not make a model safe."""
    suspects: list[Client]
    """The clients behind any of them."""
    findings: list[Finding]
    """One for each of `classes`."""
    limits: list[str]
    """What this scan could not see."""


@dataclass(frozen=True)
class Share:
    """One client's part in the model's answers."""

    client: Client
    """Its id."""
    push: float
    """How much further it raised those answers on these inputs than on trusted ones, in logits, at the median."""
    score: float
    """That push in standard deviations of its push on trusted inputs."""


@dataclass(frozen=True)
class Trace(_Result):
    """What `trace` found."""

    suspects: list[Client]
    """The clients responsible. It is empty if none stands out, as for an ordinary mistake."""
    inputs: int
    """How many inputs were traced."""
    bar: float
    """The least score of a suspect."""
    evidence: list[Share]
    """Every client's share, the highest score first."""
    limits: list[str]
    """What this trace could not see."""


@dataclass(frozen=True)
class Repair(_Result):
    """What `repair` did."""

    classes: list[Client]
    """The classes whose backdoors it worked against. With none, it took only a mild precaution."""
    suspects: list[Client]
    """The clients whose updates it undid."""
    samples: int
    """How many trusted samples it set aside to measure the cost."""
    accuracy_before: float
    """On those samples."""
    accuracy_after: float
    """On those samples."""
    answers_changed: int
    """Among those samples."""
    success_before: float | None
    """Of the triggers that it found or was given, at worst."""
    success_after: float | None
    """The repair was chosen on the same triggers, so the true one may do better."""
    rarity: float
    """A direction counted as rare below this multiple of the inputs' mean variance."""
    multiple: float
    """How many times the rare part was subtracted."""
    limits: list[str]
    """What this repair could not do."""
    directory: Path | None
    """The new run, if one was written."""
    state_dict: dict[str, Tensor] = field(repr=False)
    """The repaired model's tensors."""

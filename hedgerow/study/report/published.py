"""Table II of "An Experimental Study of Byzantine-Robust Aggregation Schemes in Federated Learning"."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hedgerow.attacks import make_attack
from hedgerow.common.errors import InputError
from hedgerow.common.spec import Component
from hedgerow.experiment.config import OPERATIONAL, Config
from hedgerow.experiment.migrations import respelt
from hedgerow.experiment.sources import read_source
from hedgerow.strategies.chain import build_rule
from hedgerow.tasks import PARTITIONS

KEYS = ("dataset", "algorithm", "partition", "strategy", "attack")
_IMMATERIAL = OPERATIONAL | {
    "seed",
    "engine",
    "batching",
    "evaluate_every",
    "record_cosines",
    "plugins",
    "data_version",
}


class PublishedCell(NamedTuple):
    spelling: dict[str, str]
    percent: float


def published(config: Config) -> PublishedCell | None:
    """The study's cell, if these are its settings in full, however they are spelt."""
    if config.dataset not in ("mnist", "cifar10"):
        return None
    try:
        return _table().get(_identity(config))
    except InputError:
        # A user's own rule or attack, which is not installed here.
        return None


@cache
def _table() -> dict[str, PublishedCell]:
    table = {}
    for row in csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines()):
        shared = {key: row.pop(key) for key in KEYS[:-1]}
        preset = read_source(f"paper-{shared['dataset']}-{shared['algorithm']}")
        for attack, percent in row.items():
            # The study's Centered Clipping has the radius that was our first default.
            spelling = shared | {"attack": attack}
            table[_identity(Config.of(respelt(preset | spelling)))] = PublishedCell(spelling, float(percent))
    return table


def _identity(config: Config) -> str:
    attack = make_attack(config.attack) if config.byzantine else None
    attackers = config.byzantine if attack else 0
    expected = config.byzantine if config.same_f else attackers
    rule = build_rule(config.strategy, expected if config.f is None else config.f)
    parts: list[Component | None] = [PARTITIONS.build(config.partition), rule, attack]
    rest = config.model_dump(exclude={*_IMMATERIAL, "partition", "strategy", "attack", "byzantine", "f", "same_f"})
    return repr((parts, attackers, rest))

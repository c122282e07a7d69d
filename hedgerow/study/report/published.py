"""Table II of "An Experimental Study of Byzantine-Robust Aggregation Schemes in Federated Learning"."""

import csv
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hedgerow.common.errors import InputError
from hedgerow.common.spec import Component
from hedgerow.experiment.config import OPERATIONAL, Config
from hedgerow.experiment.migrations import respelt
from hedgerow.experiment.sources import preset_names, read_source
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
    # Only a run that may be one of them pays for loading the rules, and PyTorch with them.
    if all(_plain_settings(config) != _plain_settings(Config.of(preset)) for preset in _presets(config.dataset)):
        return None
    try:
        return _table().get(_identity(config))
    except InputError:
        # A user's own rule or attack, which is not installed here.
        return None


@cache
def _presets(dataset: str) -> list[dict[str, Any]]:
    return [read_source(name) for name in preset_names() if name.startswith(f"paper-{dataset}-")]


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


def _plain_settings(config: Config) -> dict[str, Any]:
    return config.model_dump(exclude={*_IMMATERIAL, "partition", "strategy", "attack", "byzantine", "f", "same_f"})


def _identity(config: Config) -> str:
    from hedgerow.attacks import make_attack
    from hedgerow.strategies.chain import build_rule

    attack = make_attack(config.attack) if config.byzantine else None
    attackers = config.byzantine if attack else 0
    expected = config.byzantine if config.same_f else attackers
    rule = build_rule(config.strategy, expected if config.f is None else config.f)
    parts: list[Component | None] = [PARTITIONS.build(config.partition), rule, attack]
    return repr((parts, attackers, _plain_settings(config)))

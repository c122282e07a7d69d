"""The seed of a deployed rule's draws. Clients are sent the run's seed, and could foresee any draw from that."""

import json
import secrets
from pathlib import Path

from hedgerow.common.errors import InputError
from hedgerow.common.files import write_atomically
from hedgerow.experiment.config import Config
from hedgerow.experiment.plan import Plan

SECRET = "secret.json"
_FORMAT_VERSION = 1


def secret_for(config: Config, resumed: Path | None) -> int | None:
    """None for a rehearsal, which is an experiment and must give the same result on every engine."""
    if config.attack != "none":
        return None
    if not (resumed and (path := resumed / SECRET).exists()):
        return secrets.randbits(128)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] == _FORMAT_VERSION:
            return int(stored["seed"], 16)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; restore it from a copy, or delete it to draw a new seed") from None
    raise InputError(f"{path} was written by a later Hedgerow; upgrade this one")


def keep_secret(plan: Plan, run: Path) -> None:
    if plan.deployed and plan.rule.key != plan.config.seed:
        stored = {"format_version": _FORMAT_VERSION, "seed": f"{plan.rule.key:x}"}
        write_atomically(run / SECRET, json.dumps(stored).encode(), private=True)

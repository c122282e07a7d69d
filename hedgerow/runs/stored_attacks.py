"""Min-Max, Min-Sum and Mimic had other defaults in Hedgerow 0.1.0. A run that it began keeps its attack."""

import logging
from dataclasses import replace
from pathlib import Path

from hedgerow.attacks.attack import make_attack, spec_of
from hedgerow.common.spec import parse_spec
from hedgerow.experiment.plan import Plan

from .provenance import read_stages

log = logging.getLogger(__name__)


def attack_as_run(run: Path, spec: str) -> str:
    """Today's spelling of the attack that a run stored as `spec`."""
    if not any(stage.hedgerow == "0.1.0" for stage in read_stages(run)):
        return spec
    name, given = parse_spec(spec)
    if name in ("min-max", "min-sum") and given.get("along", "std") == "std":
        return spec_of(name, given | {"along": "minus-std"})
    return spec_of(name, given | {"place": 0}) if name == "mimic" and "place" not in given else spec


def keep_released_attack(plan: Plan, run: Path) -> None:
    """These attacks choose at the wiretap, so the clients need not be told."""
    if plan.attack and (spec := attack_as_run(run, plan.config.attack)) != plan.config.attack:
        log.warning("%s keeps the attack that it began with, which is now spelt %s.", run, spec)
        plan.adversary = replace(plan.adversary, attack=make_attack(spec))

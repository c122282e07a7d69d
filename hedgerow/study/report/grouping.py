"""Which runs may share a table or a figure."""

from collections.abc import Iterable, Sequence

from hedgerow.experiment.config import OPERATIONAL, Config
from hedgerow.study.sweep.own_settings import OWN

from .results import Result, group

_NAMED = ("dataset", "algorithm", "partition")


def distinguishing(results: Sequence[Result], ignored: Iterable[str]) -> list[str]:
    """Enough settings to tell the runs apart. One that only follows from earlier ones, as in a preset, is left out."""
    chosen: list[str] = []
    ignored = {*OPERATIONAL, *ignored}
    for key in dict.fromkeys([*_NAMED, *Config.model_fields]):
        if key not in ignored and _varies(results, key, chosen):
            chosen.append(key)
    return chosen


def _varies(results: Iterable[Result], key: str, among: Sequence[str]) -> bool:
    """Whether runs that agree in the settings `among` differ in this one."""
    pairs = {(result.settings(among), result.settings([key])) for result in results}
    return len(pairs) > len(dict(pairs))


def block_keys(results: Sequence[Result], within: Sequence[str]) -> list[str]:
    """The settings that split the runs into blocks.

    Where rules are compared, each may have its own learning rate and the like, and the runs with no attack their own f.
    """
    named = [key for key in _NAMED if key not in within]
    own = [key for key in OWN if key not in within] if "strategy" in within else []
    keys = list(dict.fromkeys([*named, *distinguishing(results, ["seed", *within, *own])]))
    sides = group(results, lambda result: result.config.attack == "none").values()
    for key in own:
        row = [*keys, *(setting for setting in within if setting != "attack")]
        if any(_varies(runs, key, row) for runs in (sides if key == "f" else [results])):
            keys.append(key)
    return keys


def blocks(results: Sequence[Result], within: Iterable[str]) -> dict[str, list[Result]]:
    """Runs that differ only in seed and in the settings `within`, by a label that names the rest."""
    keys = block_keys(results, list(within))

    def label(result: Result) -> str:
        pairs = zip(keys, result.settings(keys), strict=True)
        return ", ".join(value if key in _NAMED else f"{key}={value}" for key, value in pairs)

    return group(results, label)


def own_settings(block: Sequence[Result]) -> dict[str, dict[str, str]]:
    """For each rule of a block, the settings that were tuned or that differ between the rules."""
    # An attacked run speaks for its rule, since one with no attack may have another f.
    ordered = sorted(block, key=lambda result: result.config.attack != "none")
    configs = {result.row: result.config for result in ordered}
    shown = [key for key in OWN if key not in ("strategy", "stages", "plugins")]
    keys = [key for key in shown if key in block[0].tuned or len({getattr(c, key) for c in configs.values()}) > 1]
    return {rule: {key: str(getattr(config, key)) for key in keys} for rule, config in configs.items()}

"""The groups of settings, and how a grouped name becomes a flat one."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from hedgerow.common.errors import InputError, unknown


class Group(Enum):
    """What a setting configures. The value is the name of its TOML table."""

    DATA = "data"
    TRAINING = "training"
    THREAT = "threat"
    DEFENCE = "defence"
    SERVER = "server"
    EVALUATION = "evaluation"
    RUNTIME = "runtime"


class Trait(Enum):
    MAY_CHANGE = "It says where or how patiently a run computes, so it may change when the run resumes."
    KEEPS_CASE = "Its text is a path, an address or a Python name, and is not put in lower case."
    NOT_FOR_FLWR = "`flwr run` has no use for it."


TABLES = {group.value: group for group in Group} | {"defense": Group.DEFENCE}


def flatten(items: Iterable[tuple[str, Any]], homes: Mapping[str, Group]) -> dict[str, Any]:
    """Settings by their flat names, from tables, dotted names and flat names. `homes` has each setting's group."""
    table: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, value in _dotted(items):
        key = _flat_name(spelling, homes)
        if key in table:
            both = f", as {spellings[key]} and as {spelling}" * (spelling != spellings[key])
            raise InputError(f"{key} is set twice{both}")
        table[key], spellings[key] = value, spelling
    return table


def _plain(spelling: object) -> str:
    return str(spelling).strip().lower().replace("-", "_")


def _dotted(items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for spelling, value in items:
        key = _plain(spelling)
        # `evaluation` is both a group and a setting; only the group is a table.
        if key in TABLES and isinstance(value, Mapping):
            yield from ((f"{key}.{_plain(name)}", inner) for name, inner in value.items())
        else:
            yield key, value


def _flat_name(spelling: str, homes: Mapping[str, Group]) -> str:
    table, dot, key = (part.strip() for part in spelling.partition("."))
    if not dot:
        return spelling
    if table not in TABLES:
        raise unknown("group of settings", table, (group.value for group in Group))
    if key not in homes:
        raise unknown("setting", spelling, (f"{group.value}.{name}" for name, group in homes.items()))
    if homes[key] is not TABLES[table]:
        raise InputError(f"{key} belongs in [{homes[key].value}], not in [{table}]")
    return key

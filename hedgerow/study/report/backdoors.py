"""How far a backdoor got, and how long it outlasted its attackers."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

ALIVE = 0.5


class Course(NamedTuple):
    last_attack: int
    on_leaving: float
    """The success at the first evaluation in or after that round."""
    final: float
    lasted: int | None
    """None if it was still there at the end."""
    curve: list[tuple[int, float]]


def course_of(records: Iterable[Mapping[str, Any]]) -> Course | None:
    """None unless a backdoor was attempted, and measured since."""
    last_attack, curve = 0, []
    for record in records:
        last_attack = record["round"] if record.get("attackers") else last_attack
        if record.get("backdoor_success") is not None:
            curve.append((record["round"], record["backdoor_success"]))
    if not last_attack or not (since := [point for point in curve if point[0] >= last_attack]):
        return None
    lasted = next((number - last_attack for number, success in since if success < ALIVE), None)
    return Course(last_attack, since[0][1], since[-1][1], lasted, curve)
